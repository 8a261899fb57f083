"""PyTorch's tensors as arguments of a jitted function."""

import pytest

import polyfuse as pf
from tests.tracing.agreement import values

torch = pytest.importorskip("torch")
X = torch.from_numpy(values((3, 4)))
N = torch.arange(4)


@pytest.mark.parametrize(
    ("function", "is_compiled"),
    [
        (lambda x, n: (x.var(-1), x.std(1, unbiased=False)), True),
        (lambda x, n: (x.transpose(0, 1), x[1, 2], x.size(0), x.unsqueeze(0)), True),
        (lambda x, n: (x * n, n / 2, n * 0.5), True),
        (lambda x, n: tuple(x.max(1)), False),
        (lambda x, n: x.repeat(2, 1), False),
        (lambda x, n: torch.softmax(x, -1), False),
    ],
)
@pytest.mark.filterwarnings("ignore:Nothing of")
def test_methods_and_types_are_pytorchs(function, is_compiled):
    jitted = pf.jit(function)
    torch.testing.assert_close(jitted(X, N), function(X, N))
    assert jitted.cache_info().python_calls == (not is_compiled), pf.explain(jitted)


def test_a_write_to_what_autograd_saved_is_noticed():
    @pf.jit
    def double(x):
        x *= 2

    for _ in range(2):
        saved = X.clone()
        loss = (torch.ones(3, 4, requires_grad=True) * saved).sum()
        double(saved)
        assert torch.equal(saved, 2 * X) and double.kernels
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_tensor_of_a_constant_is_a_copy():
    constant = pf.constant([1.0, 2.0])
    torch.from_dlpack(constant).zero_()
    assert constant.tolist() == [1.0, 2.0]


def test_a_parameter_is_accepted_and_no_gradient_is_silently_lost():
    weight = torch.nn.Parameter(X.T.clone())
    dense = pf.jit(lambda x, w: x @ w + 1)
    reaching = pf.jit(lambda x: x @ weight + 1)
    with torch.no_grad():
        torch.testing.assert_close([dense(X, weight), reaching(X)], [X @ weight + 1] * 2)
        assert dense.kernels and reaching.kernels and not dense(X, weight).requires_grad
    y = dense(X, weight)
    torch.testing.assert_close(y, X @ weight + 1)
    with pytest.raises(pf.ArgumentError, match="computes no gradients"):
        (y.sum() + weight.sum()).backward()
    (gradient,) = torch.autograd.grad(reaching(X).sum(), weight)
    torch.testing.assert_close(gradient, X.sum(0)[:, None].expand(4, 3))
