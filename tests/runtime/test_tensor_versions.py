"""Autograd learns of a kernel's write into a tensor."""

import pytest

import polyfuse as pf

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("make", [pf.compile, lambda kernel: pf.Program([kernel])])
def test_a_write_into_a_saved_tensor_makes_backward_raise(make):
    run = make(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]"))
    weight, x, y = torch.ones(3, requires_grad=True), torch.ones(3), torch.ones(3)
    of_input, of_output = (weight * x).sum(), (weight * y).sum()
    run(x=x, y=y)
    of_input.backward()
    assert weight.grad.tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        of_output.backward()
