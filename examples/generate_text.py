"""Generates text greedily with an ONNX decoder, from an empty cache on.

python benchmarks/make_zoo.py zoo smollm2_decode
python examples/generate_text.py [zoo/smollm2_decode.onnx] [--prompt TEXT] [--check]

The decoder takes input_ids, attention_mask, past_key_values.* and perhaps position_ids, and gives logits and present.*.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import fusile

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END_OF_TURN = "<|im_end|>"

Feeds = dict[str, np.ndarray]
Step = Callable[[Feeds], list[np.ndarray]]


def carried_names(engine: fusile.Engine) -> dict[str, str]:
    """For each output that is part of the cache, the input that takes it in the next step."""
    presents = (name for name, _ in engine.outputs if name.startswith("present."))
    return {name: name.replace("present", "past_key_values", 1) for name in presents}


def empty_cache(engine: fusile.Engine) -> Feeds:
    """Each tensor is [batch, heads, tokens, width]."""
    return {
        name: np.zeros((1, shape.dims[1], 0, shape.dims[3]), shape.dtype)
        for name, shape in engine.inputs
        if name.startswith("past_key_values.")
    }


def generate(step: Step, engine: fusile.Engine, prompt: list[int], limit: int, stop: int | None) -> Iterator[int]:
    """`step` gets the cache in its first call only, and keeps it from then on."""
    names = {name for name, _ in engine.inputs}
    cache, new, seen = empty_cache(engine), prompt, 0
    for _ in range(limit):
        total = seen + len(new)
        feeds = {
            "input_ids": np.int64([new]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(seen, total, dtype=np.int64)[None],
        }
        logits = step({name: value for name, value in feeds.items() if name in names} | cache)[0]
        if (token := int(logits[0, -1].argmax())) == stop:
            return
        yield token
        cache, new, seen = {}, [token], total


def onnxruntime_step(model: Path, carried: dict[str, str]) -> Step:
    import onnxruntime

    session, cache = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]), {}

    def step(feeds: Feeds) -> list[np.ndarray]:
        logits, *presents = session.run(["logits", *carried], cache | feeds)
        cache.update(zip(carried.values(), presents, strict=True))
        return [logits]

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path, default=Path("zoo/smollm2_decode.onnx"))
    parser.add_argument("--tokenizer", help=f"a tokenizer.json; by default, that of {REPOSITORY}")
    parser.add_argument("--prompt", default="What does a compiler do?")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    parser.add_argument("--check", action="store_true", help="compare the tokens with ONNX Runtime's")
    options = parser.parse_args()
    if not options.model.exists():
        parser.error(f"{options.model} does not exist; `python benchmarks/make_zoo.py zoo smollm2_decode` writes one.")
    tokenizer = Tokenizer.from_file(options.tokenizer or hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    stop = tokenizer.token_to_id(END_OF_TURN)
    prompt = tokenizer.encode(options.prompt if stop is None else CHAT.format(options.prompt)).ids
    if not prompt:
        parser.error("the prompt is empty")

    engine = fusile.compile(options.model)
    carried = carried_names(engine)
    stream = engine.stream(carried)
    began = time.perf_counter()
    tokens = list(generate(stream.run, engine, prompt, options.tokens, stop))
    seconds = time.perf_counter() - began
    print(tokenizer.decode(tokens))
    print(f"\n{len(tokens)} tokens in {seconds:.2f} s, after a prompt of {len(prompt)}. Variants: {engine.variants}.")

    if options.check:
        expected = list(generate(onnxruntime_step(options.model, carried), engine, prompt, options.tokens, stop))
        if tokens != expected:
            raise SystemExit(f"ONNX Runtime gives other tokens:\n{tokenizer.decode(expected)}")
        print("ONNX Runtime gives the same tokens.")


if __name__ == "__main__":
    try:
        main()
    except fusile.FusileError as error:
        raise SystemExit(f"Error: {error}") from None
