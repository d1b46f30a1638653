"""Packages from PyPI, unmodified, give the same answers on Fusile as on ONNX Runtime."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.oracle import assert_same, parse_model

SWITCH = "import fusile.compat; fusile.compat.replace_onnxruntime()"
# Any use of the real one would have loaded this module too.
NEVER_LOADED = "import sys; assert 'onnxruntime.capi.onnxruntime_inference_collection' not in sys.modules"


def run(*lines):
    return subprocess.run([sys.executable, "-c", "\n".join(lines)], capture_output=True, text=True)


def on_both(script):
    """What the script prints as JSON: on Fusile, and then on ONNX Runtime."""
    runs = [run(SWITCH, script, NEVER_LOADED), run(script)]
    assert [done.returncode for done in runs] == [0, 0], [done.stderr for done in runs]
    return [json.loads(done.stdout) for done in runs]


def test_magika():
    root = Path(__file__).parents[2]
    files = [str(root / name) for name in ("src/fusile/api.py", "pyproject.toml", "Makefile")]
    ours, theirs = on_both(f"""
import json, magika
results = magika.Magika().identify_paths({files})
print(json.dumps({{str(result.dl.label): result.score for result in results}}))""")
    assert list(ours) == ["python", "toml", "makefile"]
    assert ours == pytest.approx(theirs, abs=1e-4)


def write_voice(path, rng):
    """A voice with Piper's interface. As in a real one, the length of the sound depends on data."""
    weights = {
        "timbres": rng.standard_normal((256, 8), "float32"),
        "durations": rng.uniform(1, 3, 256).astype("float32"),
        "vocoder": rng.standard_normal((8, 1, 16), "float32") / 4,
    }
    model = parse_model(
        """voice (int64[batch_size, phonemes] input, int64[batch_size] input_lengths, float[3] scales)
                => (float[batch_size, 1, time] output)
            <int64 zero = {0}, int64 one = {1}, int64[1] last = {-1}> {
            natural = Gather(durations, input)
            pace = Gather(scales, one)
            stretched = Mul(natural, pace)
            whole = Cast<to=7>(stretched)
            ends = CumSum(whole, one)
            length = ReduceMax<keepdims=0>(ends)
            frames = Range(zero, length, one)
            column = Unsqueeze(frames, last)
            over = GreaterOrEqual(column, ends)
            counted = Cast<to=7>(over)
            places = ReduceSum<keepdims=0>(counted, last)
            spoken = Gather<axis=1>(input, places)
            features = Gather(timbres, spoken)
            channels = Transpose<perm=[0, 2, 1]>(features)
            wave = ConvTranspose<strides=[8]>(channels, vocoder)
            output = Tanh(wave)
        }""",
        weights=weights,
    )
    onnx.save(model, path)
    phonemes = "_^$ .,!abdefhiklmnoprstuvwzæðŋɐɑɔəɚɛɜɡɪɹɾʃʊʌˈˌː"  # noqa: RUF001
    config = {
        "num_symbols": 256,
        "num_speakers": 1,
        "audio": {"sample_rate": 16000},
        "espeak": {"voice": "en-us"},
        "phoneme_id_map": {phoneme: [number] for number, phoneme in enumerate(phonemes)},
    }
    Path(f"{path}.json").write_text(json.dumps(config))


def test_piper(tmp_path, rng):
    write_voice(path := tmp_path / "voice.onnx", rng)
    ours, theirs = on_both(f"""
import json, piper
voice = piper.PiperVoice.load({str(path)!r})
chunks = voice.synthesize("Hello world. This sentence is longer!", piper.SynthesisConfig(length_scale=1.5))
print(json.dumps([chunk.audio_float_array.tolist() for chunk in chunks]))""")
    assert 500 < len(ours[0]) < len(ours[1])
    assert_same(*([np.float32(sentence) for sentence in sound] for sound in (ours, theirs)))


def test_every_way_to_import_it_finds_the_replacement():
    done = run(
        SWITCH,
        SWITCH,
        "import importlib.util, onnxruntime.capi.onnxruntime_pybind11_state as state, onnxruntime",
        "from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument",
        "assert onnxruntime is fusile.compat.onnxruntime and importlib.util.find_spec('onnxruntime')",
        "assert state.InvalidArgument is InvalidArgument and issubclass(InvalidArgument, fusile.FusileError)",
        "assert tuple(map(int, onnxruntime.__version__.split('.'))) > (1, 23)",
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_replacing_too_late_warns():
    done = run("import onnxruntime", SWITCH, "import onnxruntime; print(onnxruntime.__name__)")
    assert "imported already" in done.stderr and done.stdout == "fusile.compat.onnxruntime\n"


def test_onnxruntimes_own_quantizers_remain(tmp_path, rng):
    weights = {"w": rng.standard_normal((32, 8), "float32")}
    onnx.save(
        parse_model("g (float[n, 32] x) => (float[n, 8] y) { y = MatMul(x, w) }", weights=weights), tmp_path / "m"
    )
    ours, theirs = on_both(f"""
import json, os, numpy, onnxruntime
from onnxruntime import quantization
os.chdir({str(tmp_path)!r})
feed = {{"x": numpy.linspace(-1, 1, 64, dtype="float32").reshape(2, 32)}}
class Samples(quantization.CalibrationDataReader):
    left = [feed]
    def get_next(self): return self.left.pop() if self.left else None
quantization.quantize_static("m", "q.onnx", Samples())
print(json.dumps(onnxruntime.InferenceSession("q.onnx").run(None, feed)[0].tolist()))""")
    assert_same(np.float32(ours), np.float32(theirs))


def test_a_program_and_the_processes_that_it_spawns_are_switched_without_an_edit(tmp_path):
    (script := tmp_path / "program.py").write_text("""
import subprocess, sys, onnxruntime
print(onnxruntime.__name__, sys.argv[1:], flush=True)
subprocess.run([sys.executable, "-c", "from onnxruntime import InferenceSession as S; print(S.__module__)"])
sys.exit(3)""")
    done = subprocess.run([sys.executable, "-m", "fusile.compat", script, "-h"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (3, "")
    assert done.stdout == "fusile.compat.onnxruntime ['-h']\nfusile.compat.onnxruntime._session\n"
