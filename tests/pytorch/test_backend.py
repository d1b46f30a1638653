"""What passes between PyTorch and an engine."""

import copy
import logging
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import fusile.compat._dynamo
from fusile.runtime.engine import Engine
from tests.pytorch.eager import assert_close, assert_like_eager, compiled


def in_place(x):
    x.mul_(2)
    return x + 1


def in_place_through_views(x):
    x[1:, ::2] += 1
    x.T[0].zero_()
    return x[0]


def views_of_one_result(x):
    y = x.exp()
    return y, y.T, y[1:, 2], y


def into_out(x):
    return torch.add(x[0], 1, out=x[1])


def reshaped_in_place(x):
    y = x + 1
    y.t_().unsqueeze_(0)
    return y


BOUNDARIES = {
    "the input itself": lambda x: (x, x + 1),
    "only views": lambda x: (x.T, x[1:]),
    "a clone": lambda x: x.clone(),
    "equal results": lambda x: (x + 1, x + 1),
    "a constant": lambda x: (torch.ones(3), torch.tensor([1, 2]), x.shape[0], 2.5, None),
    "transposed": lambda x: x.T * 2,
    "gaps": lambda x: x.exp()[:, ::2],
    "an offset": lambda x: x.exp()[2:],
    "expanded": lambda x: x.sum(0).expand(3, -1),
    "no axis": lambda x: x.sum(),
    "no element": lambda x: x[:0] + 1,
    "chunks": lambda x: x.exp().chunk(2, 1),
    "other types": lambda x: (x > 0, x.half(), x.bfloat16(), x.double(), x.to(torch.int8), x.argmax(1)),
    **{each.__name__: each for each in (in_place, in_place_through_views, views_of_one_result, into_out)},
    "reshaped in place": reshaped_in_place,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", BOUNDARIES)
def test_types_strides_mutations_and_aliases_are_eagers(name, dynamic):
    ours = compiled(BOUNDARIES[name], dynamic=dynamic)
    for x in (torch.randn(4, 6), torch.randn(7, 10)[1:6, 1:9])[: 1 + dynamic]:
        assert_like_eager(BOUNDARIES[name], x, ours=ours)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[::2, 1:], lambda x: x[:1].expand(3, -1), torch._neg_view, nn.Parameter]
)
def test_inputs_may_have_any_layout(view):
    assert_like_eager(lambda x: x.cos() + x, view(torch.randn(4, 6)))


def test_a_result_may_overlap_itself():
    assert compiled(lambda x: x.new_empty_strided((3, 2), (0, 2)))(torch.ones(1)).stride() == (0, 2)


def test_inputs_that_overlap_see_each_others_changes():
    def function(a, b):
        a.add_(1)
        return b * 2

    x = torch.randn(8)
    assert_like_eager(function, x[:5], x[3:])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_tensors_pass_without_copies(layout, monkeypatch):
    calls, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda *call: calls.append((call, run(*call))) or calls[-1][1])
    module, x = nn.Conv2d(3, 8, 3), torch.randn(2, 3, 9, 9).to(memory_format=layout)
    y = compiled(module)(x)
    [((engine, feeds), [result])] = calls
    [(name, shape)] = engine.inputs
    assert (feeds[name].ctypes.data, result.ctypes.data) == (x.data_ptr(), y.data_ptr())
    assert shape.strides == x.stride()
    assert_close(y, module(x), check_stride=True)


def test_a_result_outlives_later_calls_and_may_be_changed():
    function = compiled(lambda x: (x + 1, torch.zeros(3)))
    first = function(torch.zeros(3))
    first[1].add_(5)
    assert_close(function(torch.ones(3)), (torch.full([3], 2.0), torch.zeros(3)))
    assert_close(first, (torch.ones(3), torch.full([3], 5.0)))


def test_one_engine_serves_all_sizes(engines):
    def function(x, y):
        joined = torch.cat([x, y])[1:]
        return joined.softmax(0) / x.shape[0] ** 0.5, joined.flatten()[::2], x.shape[0] // 2

    ours = compiled(function, dynamic=True)
    for rows, more, columns in [(5, 3, 4), (2, 9, 7), (40, 2, 3)]:
        assert_like_eager(function, torch.randn(rows, columns), torch.randn(more, columns), ours=ours)
    assert [(each.variants, each.host_steps) for each in engines] == [(1, [])]


def test_python_numbers_may_vary(engines):
    def function(x, count, factor):
        return x[:count] * factor + count

    ours = compiled(function)
    for count in range(2, 8):
        assert_like_eager(function, torch.randn(9), count, count / 7, ours=ours)
    assert len(engines) == 2


def test_sizes_may_depend_on_data(engines):
    def function(x):
        positive = x[x > 0]
        return positive * 2, torch.ones((x > 1).sum().item()), x.max().item()

    ours = compiled(function)
    for x in (torch.randn(20), -torch.rand(20), torch.rand(20) + 1):
        assert_like_eager(function, x, ours=ours)
    assert [each.variants for each in engines] == [1]


def test_graph_breaks_are_harmless(engines):
    def function(x):
        y = x.exp()
        return y.log() if y.sum() > 6 else -y

    ours = compiled(function, fullgraph=False)
    for x in (torch.ones(3), torch.zeros(3)):
        assert_like_eager(function, x, ours=ours)
    assert len(engines) == 3


def test_threads_follow_pytorchs(engines):
    function = compiled(lambda x: x + 1)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        function(torch.ones(3))
    assert [each._compiler.recipe.threads for each in engines] == [1, 3]


def test_calls_may_come_from_several_threads():
    module, inputs = nn.Linear(64, 64).requires_grad_(False), torch.randn(40, 8, 64)
    ours = compiled(module)
    with torch.enable_grad(), ThreadPoolExecutor(4) as pool:
        ours(inputs[0])
        assert_close(list(pool.map(ours, inputs)), list(module(inputs)))


@pytest.mark.parametrize(
    ("settings", "recipe"),
    [
        ({"options": {"precision": "bf16"}}, ("bf16", False)),
        ({"options": {"tune": True}}, (None, True)),
        ({"mode": "max-autotune"}, (None, True)),
        ({"mode": "reduce-overhead"}, (None, False)),
    ],
)
def test_options_reach_the_engine(settings, recipe, engines):
    module, x = nn.Linear(32, 16), torch.randn(4, 32)
    assert_close(compiled(module, **settings)(x), module(x), atol=3e-2)
    assert [(each._compiler.recipe.precision, each._compiler.recipe.tune) for each in engines] == [recipe]


@pytest.mark.parametrize(
    ("options", "message"), [({"speed": 1}, "no option 'speed'"), ({"precision": "fp7"}, "no precision 'fp7'")]
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(torch.neg, options=options)(torch.ones(3))


def test_autocast_keeps_its_types():
    module, x = nn.Sequential(nn.Conv1d(4, 8, 3), nn.GELU(), nn.Linear(6, 5), nn.LayerNorm(5)), torch.randn(2, 4, 8)
    with torch.autocast("cpu"):
        assert_like_eager(module, x, atol=0.1)


def test_an_index_out_of_range_is_an_error_and_no_more():
    module = nn.Embedding(5, 4)
    ours = compiled(module)
    for wrong in (5, -1):
        with pytest.raises(fusile.FusileError, match=f"{wrong} is outside"):
            ours(torch.tensor([0, wrong]))
    assert_like_eager(module, torch.tensor([0, 4]), ours=ours)


def test_a_missing_operator_is_a_host_step_that_the_log_names(engines, caplog):
    assert_like_eager(lambda x: torch.lgamma(x.exp()) * 2, torch.randn(4, 6).T)
    [engine], [line] = engines, [record.getMessage() for record in caplog.records if record.name == "fusile"]
    assert line == "aten.lgamma.default runs in PyTorch, as a host step: Fusile lacks it."
    assert len(engine.host_steps) == 1 and "lgamma" in engine.host_steps[0]


@pytest.mark.filterwarnings("error:.*not writable")
def test_a_host_step_may_read_weights(engines):
    module = nn.Linear(4, 4)
    assert_like_eager(lambda x: torch.linalg.solve(module.weight, x.exp()), torch.randn(4, 6))
    assert [shape.dims for _, shape in engines[0].inputs] == [(0,), (4, 6)]  # the first orders side effects


@torch.library.custom_op("fusile_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("fusile_tests::strides", mutates_args=())
def strides(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.stride())


strides.register_fake(lambda x: torch.empty(x.ndim, dtype=torch.int64))


@torch.library.custom_op("fusile_tests::count_up", mutates_args=["x"])
def count_up(x: torch.Tensor) -> None:
    x.add_(1)


twice.register_fake(torch.empty_like)


def counts_up(x):
    y = x.exp()
    count_up(y)
    count_up(x[1])
    return y * x


HOSTED = {
    "custom": lambda x: twice(x + 1) + 1,
    "a layout": lambda x: strides(x.view(2, 2, 6).permute(2, 0, 1) + 1),
    "custom, in place": counts_up,
    "random": lambda x: (torch.rand_like(x), functional.dropout(x + 1), torch.randn(3) + torch.randn(3)),
    "complex": lambda x: (torch.fft.rfft(x + 1) * 2j).abs(),
    "complex views": lambda x: torch.view_as_real(torch.view_as_complex(x.exp().view(4, 3, 2)).conj() * 2) + 1,
    "a check": lambda x: torch.linalg.inv(x @ x.T + torch.eye(4)) * 2,
    "several results": lambda x: torch.linalg.qr(x.T + 1).R * 2,
    "a size from data": lambda x: torch.unique(x.round()) + 1,
    "a branch": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x + 1,)) * 2,
    "a loop": lambda x: torch.while_loop(lambda y: y.sum() < 99, lambda y: (y * 2,), (x.abs(),))[0] + 1,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", HOSTED)
def test_host_steps_stay_within_the_graph(name, dynamic, engines):
    ours = compiled(HOSTED[name], dynamic=dynamic)
    for _ in range(2):
        assert_like_eager(HOSTED[name], torch.randn(4, 6), ours=ours)
    assert len(engines) == 1 and engines[0].host_steps


def test_a_failed_assertion_is_raised(engines):
    def function(x):
        torch._assert_async(x.sum() > 0, "{x} must be positive")
        return x + 1

    ours = compiled(function)
    for _ in range(2):
        assert_like_eager(function, torch.ones(3), ours=ours)
        with pytest.raises(fusile.FusileError, match=r"\{x\} must be positive"):
            ours(-torch.ones(3))
    assert [each.host_steps for each in engines] == [[]]


def test_a_graph_on_another_device_runs_in_pytorch(engines, caplog):
    with caplog.at_level(logging.WARNING, "fusile"):
        assert compiled(lambda x: x + 1)(torch.ones(3, device="meta")).is_meta
    assert not engines and "A whole graph runs in PyTorch" in caplog.text


def test_graphs_that_need_gradients_run_in_pytorch_after_one_warning(engines, monkeypatch):
    monkeypatch.setattr(fusile.compat._dynamo, "_warned", False)
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    twin, ours = copy.deepcopy(module), compiled(module)
    with torch.enable_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        for each in (ours, twin):
            (each(x).sum() + each(x[0]).sum()).backward()
    assert_close(module.weight.grad, twin.weight.grad)
    assert sum("need gradients" in str(each.message) for each in caught) == 1 and not engines
    with torch.inference_mode():
        assert_close(ours(x), twin(x))
    assert len(engines) == 1


def test_a_frozen_module_is_compiled_even_with_gradients_on(engines):
    with torch.enable_grad():
        assert_like_eager(nn.Linear(4, 3).requires_grad_(False), torch.randn(2, 4))
    assert len(engines) == 1


def test_one_line_is_enough_and_the_second_process_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FUSILE_CACHE_MB", "100")
    script = """if True:
        import sys, torch
        torch.manual_seed(0)
        module, x = torch.nn.Linear(40, 30).requires_grad_(False), torch.randn(2, 40)
        torch.testing.assert_close(torch.compile(module, backend="fusile")(x), module(x))
        print("fusile.passes.runner" in sys.modules, "onnx" in sys.modules)"""
    printed = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert printed == ["True False\n", "False False\n"]
