"""The examples, offline, on tiny models."""

import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

EXAMPLES = Path(__file__).parents[1] / "examples"
WORDS = ["pad", "cat", "kitten", "dog", "car", "road", "sky"]


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="pad"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(vocabulary := str(tmp_path / "tokenizer.json"))

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments, "--tokenizer", vocabulary])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def saved(folder, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(data, name) for name, data in weights.items())
    onnx.save(model, path := str(folder / "model.onnx"))
    return path


def test_rank_sentences_orders_by_cosine_and_ignores_padding(run_example, tmp_path):
    model = saved(
        tmp_path,
        """encoder (int64[b, s] input_ids, int64[b, s] attention_mask) => (float[b, s, 2] states) {
            states = Gather(table, input_ids)
        }""",
        table=np.float32([[-9, 9], [1, 0], [4, 3], [3, 4], [0, 1], [0, 2], [-1, 0]]),
    )
    lines = run_example("rank_sentences.py", "cat", "car road", "dog", "sky", "kitten", "--model", model)
    ranking = [line.split(maxsplit=1) for line in lines[lines.index("cat") + 1 :][:4]]
    assert ranking == [["0.800", "kitten"], ["0.600", "dog"], ["0.000", "car road"], ["-1.000", "sky"]]
    assert lines[-1].startswith("Latency: ")


def test_generate_text_carries_the_cache_and_counts_positions(run_example, tmp_path):
    """The decoder's next token is the sum of all earlier tokens and their positions, modulo the vocabulary."""
    model = saved(
        tmp_path,
        """decoder (int64[1, s] input_ids, int64[1, t] attention_mask, int64[1, s] position_ids,
                    float[1, 1, p, 1] "past_key_values.0.key")
                => (float[1, 1, 7] logits, float[1, 1, t, 1] "present.0.key") {
            marks = Add(input_ids, position_ids)
            floats = Cast<to = 1>(marks)
            keys = Unsqueeze(floats, outer)
            "present.0.key" = Concat<axis = 2>("past_key_values.0.key", keys)
            mask = Cast<to = 1>(attention_mask)
            total = MatMul(mask, "present.0.key")
            whole = Cast<to = 7>(total)
            next = Mod(whole, count)
            scores = Gather(one_hot, next)
            logits = Squeeze(scores, inner)
        }""",
        outer=np.int64([1, 3]),
        inner=np.int64([1, 2]),
        count=np.array(len(WORDS), np.int64),
        one_hot=np.eye(len(WORDS), dtype=np.float32),
    )
    tokens = [WORDS.index("cat"), WORDS.index("dog")]
    for _ in range(9):
        tokens.append(sum(map(sum, enumerate(tokens))) % len(WORDS))
    lines = run_example("generate_text.py", model, "--prompt", "cat dog", "--tokens", "9", "--check")
    assert lines[0].split() == [WORDS[token] for token in tokens[2:]]
    assert lines[-1] == "ONNX Runtime gives the same tokens."
