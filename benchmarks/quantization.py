#!/usr/bin/env python3
"""Measure the speed, size and error of each mode of quantization, beside ONNX Runtime's quantizers.

    pip install onnxruntime onnx-ir pillow scikit-image transformers
    python make_zoo.py FOLDER resnet50 minilm smollm2_decode
    python quantization.py FOLDER [resnet50 resnet50_noise minilm smollm2] [--threads 2] [--rounds 5] [--modes MODE ...]

Errors are |y - y0| / |y0| against the float model, the mean over samples that no quantizer has seen. The engines of a
table take turns in short slices, so that the machine's noise hits all alike. With --rounds 0, nothing is timed.
With --modes, the other modes and ONNX Runtime's quantizers are left out.
"""

import argparse
import logging
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

import fusile

Feeds = dict[str, np.ndarray]

TEXT = Path(__file__).with_name("opticks.txt")  # the opening of Newton's Opticks (1730), in the public domain
CALIBRATION_PHOTOS = "astronaut", "coffee", "hubble_deep_field", "coins", "grass", "clock"
HELD_OUT_PHOTOS = "chelsea", "rocket", "immunohistochemistry", "camera", "brick", "retina"
WINDOWS, WINDOW = 4, 512  # tokens, for perplexity
DECODED = 24  # tokens in each turn, after the 256 in the zoo's cache
GROUP = 32
UNCALIBRATED = "int8-weights", "int8-dynamic", "int4-weights", "int4-dynamic"
SLICE_SECONDS = 0.3
SPIN_SECONDS = 0.1  # for the last engine's threads to fall asleep


@dataclass
class Row:
    name: str
    size: int
    cells: list[str]
    turn: Callable[[], float]  # the seconds of one inference
    times: list[float] = field(default_factory=list)


def print_table(title: str, headings: list[str], rows: list[Row], rounds: int) -> None:
    """Speed is relative to the first row, the median over the rounds."""
    for _ in range(rounds):
        for row in rows:
            time.sleep(SPIN_SECONDS)
            row.times.append(row.turn())
    print(f"\n{title}\n\n| Engine | ms | Speed | MB | {' | '.join(headings)} |\n{'|---' * (4 + len(headings))}|")
    for row in rows:
        speeds = [first / own for first, own in zip(rows[0].times, row.times, strict=True)]
        timing = f"{median(row.times) * 1e3:.2f} | {median(speeds):.2f}" if rounds else "- | -"
        print(f"| {row.name} | {timing} | {row.size / 1e6:.1f} | {' | '.join(row.cells)} |", flush=True)


def seconds(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def median_seconds(run: Callable[[Feeds], object], feeds: Feeds) -> float:
    times: list[float] = []
    while sum(times) < SLICE_SECONDS:
        times.append(seconds(partial(run, feeds)))
    return median(times)


def session(path: Path, threads: int) -> Callable[[Feeds], list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return partial(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None)


def file_bytes(path: Path) -> int:
    """With its external data."""
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def onnxruntime_static(samples: list[Feeds], reduce_range: bool, source: Path, path: Path) -> None:
    class Reader:
        get_next = partial(next, iter(samples), None)

    options = {"per_channel": True, "reduce_range": reduce_range, "activation_type": QuantType.QUInt8}
    quantize_static(source, path, Reader(), **options)


def chosen(modes: Iterable[str], args) -> list[str]:
    return [name for name in modes if not args.modes or name in args.modes]


def compare_modes(
    title: str, path: Path, modes: dict[str, dict], rivals: dict[str, Callable], held_out: list[Feeds], args
) -> None:
    """`modes` holds the arguments of `fusile.quantize`, and each of `rivals` writes a quantized copy of a file."""
    feeds, reference = dict(np.load(path.with_suffix(".npz"))), session(path, args.threads)
    expected = [reference(sample)[0] for sample in held_out]

    def row(name: str, size: int, run: Callable[[Feeds], list[np.ndarray]]) -> Row:
        pairs = zip(held_out, expected, strict=True)
        error = fmean(np.linalg.norm(run(sample)[0] - y0) / np.linalg.norm(y0) for sample, y0 in pairs)
        return Row(name, size, [f"{error:.2%}"], partial(median_seconds, run, feeds))

    rows = [row("float32", file_bytes(path), fusile.compile(path, threads=args.threads).run)]
    for name in chosen(modes, args):
        program = fusile.quantize(path, **modes[name])
        rows.append(row(name, program.report.bytes, fusile.compile(program, threads=args.threads).run))
    for name, write in () if args.modes else rivals.items():
        with TemporaryDirectory() as folder:
            write(path, copy := Path(folder, "model.onnx"))
            rows.append(row(f"ONNX Runtime, {name}", file_bytes(copy), session(copy, args.threads)))
    print_table(title, ["Error"], rows, args.rounds)


def crops(photos: tuple[str, ...]) -> list[Feeds]:
    """Three squares from each of scikit-image's photographs, normalized as ImageNet's are."""
    import skimage.data
    from PIL import Image

    rng, samples = np.random.default_rng(0), []
    for photo in photos:
        image = Image.fromarray(getattr(skimage.data, photo)()).convert("RGB")
        for share in (1, 0.8, 0.6):
            side = int(share * min(image.size))
            left, top = (int(rng.integers(size - side + 1)) for size in image.size)
            pixels = np.asarray(image.resize((224, 224), box=(left, top, left + side, top + side))) / 255
            normal = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
            samples.append({"pixel_values": np.ascontiguousarray(normal.transpose(2, 0, 1)[None], np.float32)})
    return samples


def static_rivals(samples: list[Feeds]) -> dict[str, Callable]:
    return {f"int8, {bits}-bit weights": partial(onnxruntime_static, samples, bits == 7) for bits in (7, 8)}


def resnet50(args) -> None:
    samples = crops(CALIBRATION_PHOTOS)
    modes = {
        "int8": {"calibration": samples},
        "int8, percentile 99.999": {"calibration": samples, "percentile": 99.999},
        **{mode: {"mode": mode} for mode in ("int8-dynamic", "int8-weights", "fp16", "bf16")},
        "fp8": {"mode": "fp8", "calibration": samples},
    }
    path = args.folder / "resnet50.onnx"
    compare_modes("resnet50, on photographs", path, modes, static_rivals(samples), crops(HELD_OUT_PHOTOS), args)


def resnet50_noise(args) -> None:
    """With the calibration data of make_zoo.py's resnet50_int8."""
    rngs = map(np.random.default_rng, range(12))
    samples = [{"pixel_values": rng.standard_normal((1, 3, 224, 224), np.float32)} for rng in rngs]
    modes, rivals = {"int8": {"calibration": samples[:4]}}, static_rivals(samples[:4])
    compare_modes("resnet50, on noise", args.folder / "resnet50.onnx", modes, rivals, samples[4:], args)


def tokens(repository: str) -> np.ndarray:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    return np.int64(tokenizer.encode(" ".join(TEXT.read_text("utf-8").split()), verbose=False))


def minilm(args) -> None:
    ids = tokens("sentence-transformers/all-MiniLM-L6-v2")
    pieces = [np.r_[ids[0], ids[1 + 30 * at :][:30], ids[-1]][None] for at in range(64)]
    samples = [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": 0 * x} for x in pieces]
    modes = {
        "int8": {"calibration": samples[:32]},
        "int8, max_error 0.04": {"calibration": samples[:32], "max_error": 0.04},
        **{mode: {"mode": mode} for mode in (*UNCALIBRATED, "fp16", "bf16")},
        **{f"{mode}, calibrated": {"mode": mode, "calibration": samples[:32]} for mode in UNCALIBRATED[1::2]},
        "fp8": {"mode": "fp8", "calibration": samples[:32]},
    }
    rivals = {"dynamic int8": partial(quantize_dynamic, per_channel=True, reduce_range=True)}
    compare_modes("minilm, on 32 tokens", args.folder / "minilm.onnx", modes, rivals, samples[32:], args)


def perplexity(run: Callable[[Feeds], list[np.ndarray]], ids: np.ndarray, cache: Feeds) -> float:
    empty, losses = {name: value[:, :, :0] for name, value in cache.items()}, []
    for window in ids[: WINDOWS * WINDOW].reshape(WINDOWS, 1, WINDOW):
        feeds = {"input_ids": window, "attention_mask": np.ones_like(window), "position_ids": np.arange(WINDOW)[None]}
        logits = run(feeds | empty)[0][0, :-1]
        logits -= logits.max(-1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(-1)) - logits[np.arange(WINDOW - 1), window[0, 1:]])
    return float(np.exp(np.mean(losses)))


def seconds_per_token(step: Callable[[Feeds], object], ids: np.ndarray, cache: Feeds) -> float:
    """`step` gets the cache in its first call only, and keeps it from then on."""
    times = []
    for at in range(seen := next(iter(cache.values())).shape[2], seen + DECODED):
        feeds = {
            "input_ids": ids[None, at : at + 1],
            "attention_mask": np.ones((1, at + 1), np.int64),
            "position_ids": np.int64([[at]]),
        }
        times.append(seconds(partial(step, feeds | cache if at == seen else feeds)))
    return median(times)


def onnxruntime_int4(source: Path, path: Path, accuracy_level: int) -> None:
    """Transposed weights are folded first, or its quantizer would leave them in float."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(source)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in [node for node in model.graph.node if node.op_type == "Transpose" and node.input[0] in weights]:
        turned = onnx.numpy_helper.to_array(weights[node.input[0]]).transpose(node.attribute[0].ints)
        model.graph.initializer.append(onnx.numpy_helper.from_array(turned, node.output[0]))
        model.graph.node.remove(node)
    quantizer = MatMulNBitsQuantizer(model, block_size=GROUP, is_symmetric=True, accuracy_level=accuracy_level)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def smollm2(args) -> None:
    path, ids = args.folder / "smollm2_decode.onnx", tokens("HuggingFaceTB/SmolLM2-135M-Instruct")
    cache = {name: value for name, value in np.load(path.with_suffix(".npz")).items() if name.startswith("past")}
    carried = {name.replace("past_key_values", "present"): name for name in cache}

    def row(name: str, size: int, run: Callable, step: Callable) -> Row:
        return Row(name, size, [f"{perplexity(run, ids, cache):.2f}"], partial(seconds_per_token, step, ids, cache))

    def fusile_row(name: str, size: int, model: Path | fusile.Program) -> Row:
        engine = fusile.compile(model, threads=args.threads)
        return row(name, size, engine.run, engine.stream(carried).run)

    def onnxruntime_row(arithmetic: str, accuracy_level: int) -> Row:
        with TemporaryDirectory() as folder:
            onnxruntime_int4(path, copy := Path(folder, "model.onnx"), accuracy_level)
            run, size, past = session(copy, args.threads), file_bytes(copy), {}

        def step(feeds: Feeds) -> None:
            past.update(zip(cache, run(past | feeds)[1:], strict=True))

        return row(f"ONNX Runtime, MatMulNBits, {arithmetic} arithmetic", size, run, step)

    rivals = [] if args.modes else [onnxruntime_row("float32", 1), onnxruntime_row("int8", 4)]
    rows = [fusile_row("lossless", file_bytes(path), path)]
    for mode in chosen(UNCALIBRATED, args):
        program = fusile.quantize(path, mode)
        rows.append(fusile_row(mode, program.report.bytes, program))
    print_table("smollm2, for each token", ["Perplexity"], rows + rivals, args.rounds)


PARTS = {part.__name__: part for part in (resnet50, resnet50_noise, minilm, smollm2)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--modes", nargs="+", metavar="MODE", help="as the tables name them")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    logging.disable(logging.WARNING)  # ONNX Runtime's quantizers log each node
    for name in arguments.parts or PARTS:
        PARTS[name](arguments)
