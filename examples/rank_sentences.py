"""Ranks sentences by how close their meaning is to a query's, with MiniLM.

python examples/rank_sentences.py ["a query" ["a sentence" ...]]
"""

import argparse
import statistics
import time
import timeit
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Padding, Tokenizer

import fusile

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I make my neural network run faster?"
SENTENCES = [
    "Knead the dough, then let it rise for an hour.",
    "She runs faster than anyone else on the team.",
    "A compiler can speed up deep learning models by fusing their layers.",
    "The office network will be down on Friday.",
    "Quantized weights cut the latency of inference.",
]
TIMED_RUNS = 20


def tokenize(tokenizer: CompiledTokenizer, texts: list[str]) -> dict[str, np.ndarray]:
    encodings = tokenizer.encode_batch(texts, padding=Padding())  # to the longest; the file may ask for a fixed length
    return {
        "input_ids": np.int64([each.ids for each in encodings]),
        "attention_mask": np.int64([each.attention_mask for each in encodings]),
        "token_type_ids": np.int64([each.type_ids for each in encodings]),
    }


def embed(engine: fusile.Engine, feeds: dict[str, np.ndarray]) -> np.ndarray:
    """For each text, the unit vector in the direction of its tokens' mean."""
    sums = (engine.run(feeds)[0] * feeds["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", type=Path, help=f"an ONNX encoder; by default, that of {REPOSITORY}")
    parser.add_argument("--tokenizer", help="its tokenizer.json")
    options = parser.parse_args()
    model = options.model or hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(options.tokenizer or hf_hub_download(REPOSITORY, "tokenizer.json")).compile()

    began = time.perf_counter()
    engine = fusile.compile(model)
    print(f"Compiled in {time.perf_counter() - began:.1f} s.\n")

    tokens = tokenize(tokenizer, [options.query, *options.sentences])
    feeds = {name: tokens[name] for name, _ in engine.inputs}
    query, *sentences = embed(engine, feeds)
    print(options.query)
    for similarity, sentence in sorted(zip(np.dot(sentences, query), options.sentences, strict=True), reverse=True):
        print(f"{similarity:7.3f}  {sentence}")

    seconds = statistics.median(timeit.repeat(lambda: engine.run(feeds), number=1, repeat=TIMED_RUNS))
    batch, length = feeds["input_ids"].shape
    print(f"\nLatency: {seconds * 1000:.2f} ms for {batch} texts of {length} tokens (median of {TIMED_RUNS} runs).")


if __name__ == "__main__":
    try:
        main()
    except fusile.FusileError as error:
        raise SystemExit(f"Error: {error}") from None
