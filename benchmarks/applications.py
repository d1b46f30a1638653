"""Times other people's packages, unmodified, on ONNX Runtime and on Fusile, and prints the table of docs/switching.md.

python benchmarks/applications.py FOLDER [NAME...]

FOLDER keeps the exported models. Each measurement is a process of its own, and Fusile's are under
`python -m fusile.compat`, so nothing here names Fusile. tests/applications compares the answers.
"""

import argparse
import contextlib
import itertools
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

SENTENCE = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest."
TEXT = Path(__file__).with_name("opticks.txt")
EXPORTED = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "whisper": "openai/whisper-tiny"}
ROUNDS, REPEATS = 2, 5


def passages():
    words = TEXT.read_text("utf-8").split()
    return [" ".join(words[40 * number :][: 8 + number]) for number in range(32)]


def smollm2(folder):
    """optimum: 32 tokens from SmolLM2-135M"""
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    model, tokenizer = (kind.from_pretrained(folder / "smollm2") for kind in (ORTModelForCausalLM, AutoTokenizer))
    chat = [{"role": "user", "content": "What is the capital of France, and what is it known for?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    return lambda: tokenizer.decode(model.generate(**prompt, min_new_tokens=32, max_new_tokens=32)[0])


def whisper(folder):
    """optimum: a spoken sentence through Whisper tiny"""
    import numpy as np
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    model, processor = (kind.from_pretrained(folder / "whisper") for kind in (ORTModelForSpeechSeq2Seq, AutoProcessor))
    features = processor(np.load(folder / "speech.npy"), sampling_rate=16000, return_tensors="pt")
    return lambda: processor.decode(model.generate(**features, language="en")[0], skip_special_tokens=True)


def sentence_transformers(folder):
    """sentence-transformers: 32 passages through MiniLM"""
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(str(folder / "minilm"), backend="onnx"), passages()
    return lambda: model.encode(texts)


def fastembed(folder):
    """fastembed: 32 passages through MiniLM"""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, ModelSource(hf="Xenova/all-MiniLM-L6-v2"), 384)
    model, texts = TextEmbedding("minilm", specific_model_path=str(folder / "minilm")), passages()
    return lambda: list(model.embed(texts))


def piper(folder):
    """Piper: a sentence in a medium voice"""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (name, f"{name}.json")))
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: next(iter(voice.synthesize(SENTENCE, without_noise))).audio_float_array


def rapidocr(folder):
    """RapidOCR: eight lines of print"""
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    page, reader = Image.new("RGB", (960, 480), "white"), RapidOCR()
    ImageDraw.Draw(page).text((40, 40), "\n".join(passages()[:8]), "black", font_size=22, spacing=28)
    return lambda: reader(page).txts


def magika(folder):
    """magika: the types of 32 files"""
    from magika import Magika

    model, files = Magika(), sorted(Path(os.__file__).parent.glob("*.py"))[:32]
    return lambda: [str(result.dl.label) for result in model.identify_paths(files)]


APPLICATIONS = {
    load.__name__: load for load in (smollm2, whisper, sentence_transformers, fastembed, piper, rapidocr, magika)
}


def prepare(folder, name):
    """Makes, on ONNX Runtime, what the application needs and the folder lacks."""
    if name in EXPORTED and not (folder / name).exists():
        from optimum.exporters.onnx import main_export

        main_export(EXPORTED[name], partial := folder / f"{name}.partial", do_validation=False)
        partial.rename(folder / name)
    if name == "whisper" and not (folder / "speech.npy").exists():
        import numpy as np
        from scipy.signal import resample_poly

        np.save(folder / "speech.npy", resample_poly(piper(folder)(), 16000, 22050))
    if name in ("sentence_transformers", "fastembed") and not (folder / "minilm").exists():
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(
            "sentence-transformers/all-MiniLM-L6-v2", backend="onnx", model_kwargs={"export": True}
        )
        model.save_pretrained(str(partial := folder / "minilm.partial"))
        partial.rename(folder / "minilm")


class Outcome(NamedTuple):
    engine: str  # the module that `import onnxruntime` gave
    answer: Any
    start: float  # the seconds to the first answer, imports included
    seconds: list[float]  # of each later answer
    log: str = ""


def measure(folder, name, repeats):
    logging.basicConfig(level=logging.INFO)
    began = time.perf_counter()
    work = APPLICATIONS[name](folder)
    answer, marks = work(), [time.perf_counter()]
    for _ in range(repeats):
        work()
        marks.append(time.perf_counter())
    seconds = [after - before for before, after in itertools.pairwise(marks)]
    return Outcome(sys.modules["onnxruntime"].__name__, answer, marks[0] - began, seconds)


def run(folder, name, *, fusile_cache=None, repeats=0):
    """In a new process: on Fusile if it is given a folder for its cache, and otherwise on ONNX Runtime."""
    switch = ["-m", "fusile.compat"] if fusile_cache else []
    done = subprocess.run(
        [sys.executable, *switch, __file__, folder, name, "--measure", str(repeats)],
        env={**os.environ, "FUSILE_CACHE_DIR": str(fusile_cache), "FUSILE_CACHE_MB": "4096"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr}")
    return Outcome(*json.loads(done.stdout.splitlines()[-1]))._replace(log=done.stderr)


def row(folder, name):
    """The engines take turns, so that a change in the machine's load touches both."""
    with tempfile.TemporaryDirectory() as cache:
        first = run(folder, name, fusile_cache=cache)
        rounds = [[run(folder, name, fusile_cache=on, repeats=REPEATS) for on in (None, cache)] for _ in range(ROUNDS)]
    by_engine = list(zip(*rounds, strict=True))
    theirs, ours = (statistics.median(each for done in runs for each in done.seconds) for runs in by_engine)
    their_start, our_start = (min(done.start for done in runs) for runs in by_engine)
    times = f"{theirs * 1000:.0f} | {ours * 1000:.0f} | {theirs / ours:.2f}"
    return f"| {APPLICATIONS[name].__doc__} | {times} | {their_start:.1f} | {our_start:.1f} | {first.start:.1f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(APPLICATIONS), help=", ".join(APPLICATIONS))
    parser.add_argument("--measure", type=int, metavar="REPEATS", help="runs one application here, and prints JSON")
    options = parser.parse_args()
    if options.measure is not None:
        print(
            json.dumps(measure(options.folder, *options.names, options.measure), default=lambda array: array.tolist())
        )
        return
    options.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.redirect_stdout(sys.stderr):
        for name in options.names:
            prepare(options.folder, name)
    print("| Application | ONNX Runtime, ms | Fusile, ms | Speed-up |", end=" ")
    print("Start: ONNX Runtime, s | Fusile, s | Fusile's first, s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in options.names:
        print(row(options.folder, name), flush=True)


if __name__ == "__main__":
    main()
