"""Whole modules: right, in one engine, and without a host step."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn

from tests.pytorch.eager import assert_close, assert_like_eager, compiled
from tests.test_docs import DOCS, blocks

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}


def operators_of(engine):
    return str(engine._variants.recent[0].executable.module)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu", bias=False)])
def test_recurrent_layers_stay_whole(kind, engines):
    module = kind(5, 8, num_layers=2, bidirectional=True, batch_first=True)
    x = torch.randn(2, 6, 5)
    assert_close(compiled(module)(x), module(x))
    [engine] = engines
    assert engine.host_steps == [] and operators_of(engine).count("fused_scan(") == 2
    assert "direct_matmul" not in operators_of(engine)  # the recurrent weights are packed


@pytest.mark.parametrize(
    ("make", "dims"),
    [
        (lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), [(2, 7, 32)]),
        (lambda: nn.TransformerDecoderLayer(32, 4, 64), [(7, 2, 32), (5, 2, 32)]),
        (lambda: nn.MultiheadAttention(32, 4, batch_first=True), [(2, 7, 32)] * 3),
        (lambda: nn.Sequential(nn.ConvTranspose2d(4, 8, 3, 2), nn.GroupNorm(2, 8), nn.SiLU()), [(1, 4, 5, 5)]),
        (lambda: nn.Sequential(nn.InstanceNorm2d(4), nn.Upsample(None, 1.5), nn.PixelShuffle(2)), [(2, 4, 6, 6)]),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 8, 3, padding="same")), [(2, 4, 9)]),
        (lambda: nn.LSTMCell(5, 8), [(2, 5)]),
        (lambda: nn.GRUCell(5, 8), [(2, 5)]),
    ],
)
def test_layers(make, dims, engines):
    assert_like_eager(make().eval(), *map(torch.randn, dims))
    assert [each.host_steps for each in engines] == [[]]


PADDING = torch.arange(7) >= torch.tensor([[7], [4]])


@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        ({"norm_first": True, "activation": "gelu"}, {"src_key_padding_mask": PADDING}),
        ({}, {"src_key_padding_mask": PADDING, "src_mask": torch.ones(7, 7, dtype=torch.bool).triu(1)}),
    ],
)
def test_the_fused_encoder_layer_takes_masks(settings, masks, engines):
    module, x = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, **settings).eval(), torch.randn(2, 7, 32)
    assert_close(compiled(module)(x, **masks), module(x, **masks))
    assert [each.host_steps for each in engines] == [[]]


def test_a_flattened_product_keeps_its_epilogue(engines):
    layer = transformers.Conv1D(8, 8)
    assert_like_eager(lambda x: layer(x) * x, torch.randn(2, 5, 8))
    assert [operators_of(each).count("lowered.") for each in engines] == [1]


def test_an_encoder_has_fused_attention(engines):
    module = transformers.BertModel(transformers.BertConfig(**SMALL)).eval()
    assert_like_eager(module, torch.randint(99, (3, 20)), torch.ones(3, 20, dtype=torch.int64).tril(6))
    [engine] = engines
    program = operators_of(engine)  # in which equal layers share one body
    assert engine.host_steps == [] and "online_attention" in program and "reduce_max" not in program


def test_generate_does_not_compile_for_each_token(engines):
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_key_value_heads=2)).eval()
    prompts = [torch.randint(3, 99, (1, length)) for length in (5, 9, 14)]
    settings = {"min_new_tokens": 20, "max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}
    expected = [module.generate(prompt, **settings).logits for prompt in prompts]
    module.forward = compiled(module.forward)
    assert_close([module.generate(prompt, **settings).logits for prompt in prompts], expected)
    # Dynamo traces the prompt and the step with fixed sizes first, and then with symbols.
    assert len(engines) <= 4 and all((each.variants, each.host_steps) == (1, []) for each in engines)


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(DOCS / "pytorch.md", "py")), scope := {})
    assert_close(torch.from_numpy(scope["y"]), scope["module"](scope["x"][:3]))
