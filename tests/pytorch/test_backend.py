"""`torch.compile` with polyfuse as its back end, against PyTorch's eager results."""

import configparser
import copy
from pathlib import Path

import pytest

import polyfuse as pf
from polyfuse.pytorch import Backend, operators

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture
def backend():
    torch.compiler.reset()
    torch.manual_seed(0)
    return Backend()


def left_to_pytorch(backend):
    return {what for graph in backend.graphs for what in graph.left_to_pytorch}


def assert_trains_alike(model, compiled, reference, *inputs):
    results = []
    for run, owner in ((compiled, model), (reference, reference)):
        torch.manual_seed(1)
        owner.zero_grad()
        y = run(*inputs)
        y.backward(torch.linspace(-1, 1, y.numel()).reshape(y.shape))
        results.append((y, [p.grad for p in owner.parameters()], list(owner.buffers())))
    torch.testing.assert_close(*results)


def test_a_transformer_block_trains_at_any_shape(backend):
    model = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
    reference, compiled = copy.deepcopy(model), torch.compile(model, backend=backend, dynamic=True)
    assert_trains_alike(model, compiled, reference, torch.randn(3, 5, 16))
    assert_trains_alike(model, compiled, reference, torch.randn(4, 7, 16))
    assert [graph.kind for graph in backend.graphs] == ["Forward", "Backward"]
    assert all("attention" in what for what in left_to_pytorch(backend))
    subgraphs = [subgraph for graph in backend.graphs for subgraph in graph.subgraphs]
    assert [each.function.cache_info() for each in subgraphs] == [(1, 1)] * 4


def test_convolutions_statistics_and_dropout(backend):
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout()
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    reference, compiled = copy.deepcopy(model), torch.compile(model, backend=backend)
    assert_trains_alike(model, compiled, reference, torch.randn(3, 2, 6, 5))
    assert "Left to PyTorch: 1 x aten.native_dropout" in pf.explain(backend)
    assert all(graph.subgraphs for graph in backend.graphs)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_team_of_any_size_runs_all_of_a_launch(backend, threads):
    compiled, before = (
        torch.compile(lambda x: x.exp() + 1, backend=backend),
        torch.get_num_threads(),
    )
    torch.set_num_threads(threads)
    try:
        for x in torch.randn(3, 1 << 19):
            torch.testing.assert_close(compiled(x), x.exp() + 1)
    finally:
        torch.set_num_threads(before)


def pointwise(x, n):
    x = torch.where(n == 1, torch.nan, x)
    return (
        *(
            x * n,
            n / 2,
            n * 0.5,
            n.to(torch.int8) + 3,
            x.half() * 3,
            x.double() + x,
            ~(n > 1),
        ),
        *(x.sign(), x.relu(), x.clamp(min=0), x.clamp(-x.abs() / 2, x), torch.sub(x, n, alpha=2)),
        *(x**2, x**3, x.abs() ** 0.3, 2**x, n.rsqrt(), x.sigmoid(), x.erf(), x.round(), n >= 1.5),
        *(x.bool(), x.masked_fill(n == 2, -torch.inf), torch.logical_and(x, n), F.silu(x)),
    )


def reductions(x, n):
    return (
        *(x.sum(), (n > 0).sum(), x.mean(0), x.amax(1, True), x.min(), x.argmax(1), (x > 1).any(1)),
        *(*torch.var_mean(x, 1), x.sum().sum(0), x.sum(1, dtype=torch.float64), x.softmax(-1)),
        torch.addmm(x[:, :1] * torch.nan, x, x.T, beta=0, alpha=2),
    )


def parts(x, n):
    y = x.clone()
    y[1], y[:, ::2] = n, 7
    return (
        *(y, torch.cat([x, n[None]]), F.pad(x, (1, -2, 0, 1), value=3), x.flip(1), x.tril()),
        *(x.split([1, 3], 1)[1] * 2, x.T.contiguous(), x.T * 2, torch.arange(2, 9, 3) * n[1]),
    )


@pytest.mark.parametrize("function", [pointwise, reductions, parts])
def test_operators_have_pytorchs_values_types_and_strides(backend, function):
    x, n = torch.randn(3, 4), torch.arange(4)
    found, expected = torch.compile(function, backend=backend, fullgraph=True)(x, n), function(x, n)
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert [y.is_contiguous() for y in found] == [y.is_contiguous() for y in expected]
    assert left_to_pytorch(backend) == set()


def test_writes_and_views_alias_as_in_pytorch(backend):
    def function(x):
        y = x.mul_(2) + 1
        return x[1], y, y.T

    x = torch.ones(2, 3)
    row, y, transposed = torch.compile(function, backend=backend)(x)
    row.zero_(), y.neg_()
    assert x.tolist() == [[2] * 3, [0] * 3] and transposed.tolist() == [[-3] * 2] * 3


def test_other_types_and_operators_are_left_to_pytorch(backend):
    def function(x):
        early, late = torch.rand_like((x + 1).cumsum(0) * 2), torch.rand(5)
        return (x.cfloat() * 3).abs() + early - 2 * late, (x * 2)[x > 0] + 1

    x, results = torch.randn(5), []
    for run in (function, torch.compile(function, backend=backend, fullgraph=True)):
        torch.manual_seed(3)
        results.append(run(x))
    torch.testing.assert_close(*results)
    assert {"aten.cumsum.default", "aten.mul.Tensor, on torch.complex64"} < left_to_pytorch(backend)


def test_a_subgraph_that_fails_to_compile_says_so_and_runs_in_pytorch(backend, monkeypatch):
    monkeypatch.setitem(operators.OPERATORS, "cosh", lambda result, x: x.no_such_method())
    x = torch.randn(4)
    with pytest.warns(pf.PolyfuseWarning, match="left to PyTorch: aten.cosh"):
        found = torch.compile(lambda x: x.cosh() * 2, backend=backend)(x)
    assert torch.equal(found, x.cosh() * 2) and "no_such_method" in backend.explain()


def test_options(backend):
    def function(x):
        return x * 2 + 1

    x = torch.randn(4)
    found = torch.compile(function, backend=backend, options={"device": "cpu"})(x)
    assert torch.equal(found, function(x))
    with pytest.raises(Exception, match="Did you mean 'device'"):
        torch.compile(function, backend=backend, options={"devise": "cpu"})(x)


def test_the_entry_point_names_the_back_end(run_python, tmp_path):
    setup = configparser.ConfigParser()
    setup.read(Path(pf.__file__).parents[1] / "setup.cfg")
    entries = setup["options.entry_points"]["torch_dynamo_backends"]
    (info := tmp_path / "polyfuse-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: polyfuse\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]{entries}\n")
    script = f"""
        import sys, polyfuse.pytorch, polyfuse.logits
        assert "torch" not in sys.modules
        sys.path.insert(0, {str(tmp_path)!r})
        import torch
        double = torch.compile(lambda x: 2 * x, backend="polyfuse")
        print(double(torch.ones(2)).tolist(), polyfuse.pytorch.backend.explain())
    """
    output = run_python(script).stdout
    assert output.startswith("[2.0, 2.0] Inference graph") and "in 1 launches" in output


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_a_trained_convolutional_network_is_compiled(backend, layout):
    model = nn.Sequential(
        nn.Conv2d(6, 20, (3, 5), stride=(2, 1), padding=(1, 3), dilation=(1, 2)),
        nn.BatchNorm2d(20),
        nn.Conv2d(20, 20, 3, groups=20),
    )
    x, layout = torch.randn(2, 6, 15, 13), getattr(torch, layout)
    model(x)
    model, x = model.eval().to(memory_format=layout), x.to(memory_format=layout)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))
    assert left_to_pytorch(backend) == {"aten.convolution.default, transposed or in groups"}
