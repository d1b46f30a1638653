import numpy as np
import pytest

import fusile
from tests.oracle import assert_agrees, assert_same, node_model, parse_model


def parts(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("length", [5, 12, 600])
@pytest.mark.parametrize(
    ("inverse", "onesided", "transform"), [(0, 0, np.fft.fft), (1, 0, np.fft.ifft), (1, 1, np.fft.irfft)]
)
def test_a_signal_is_cut_or_padded(target, rng, symbolic, length, inverse, onesided, transform):
    x = rng.standard_normal((2, 8, 3, 2), np.float32)
    model = node_model(
        "DFT", {"x": x}, {"n": np.int64(length)}, opset=17, symbolic=symbolic, inverse=inverse, onesided=onesided
    )
    expected = parts(transform(x[..., 0] + 1j * x[..., 1], length, axis=1))
    assert_same(fusile.compile(model, target).run({"x": x}), [expected[..., :1] if onesided else expected])


def test_a_spectrogram_of_any_length_is_compiled_once(target, rng):
    model = parse_model(
        """g (float[batch, samples, 1] x) => (float[batch, frames, 21, 2] y) {
            window = HannWindow(length)
            y = STFT(x, step, window)
        }""",
        weights={"length": np.int64(40), "step": np.int64(16)},
    )
    calls = ({"x": rng.standard_normal((batch, n, 1), np.float32)} for batch, n in [(1, 40), (2, 333)])
    engine = assert_agrees(model, target, *calls, tolerance=1e-4)
    assert engine.variants == 1
    assert target == "ref" or engine.host_steps == []
    with pytest.raises(fusile.FusileError, match="40 samples is longer than the signal of 39"):
        engine.run({"x": np.zeros((1, 39, 1), np.float32)})


@pytest.mark.parametrize(("bands", "length"), [(80, 400), (20, 1024)])
def test_mel_filters(target, bands, length):
    sizes = {"bands": np.int64(bands), "length": np.int64(length), "rate": np.int64(16000)}
    assert_agrees(
        node_model("MelWeightMatrix", {}, {**sizes, "low": np.float32(20), "high": np.float32(7600)}), target, {}
    )
