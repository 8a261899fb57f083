"""The usual first mistakes name their remedy."""

import pytest

import polyfuse as pf

KERNEL = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]")


def test_a_misspelt_name_says_what_to_write():
    with pytest.raises(AttributeError, match="Did you mean pf.split_iname?"):
        pf.split_inames  # noqa: B018


def test_the_documented_subpackages_need_no_import_of_their_own():
    assert pf.__getattr__("logits").LogitsPipe.__name__ == "LogitsPipe"


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: KERNEL([1.0]), "arguments by name"),
        (lambda: pf.checked(KERNEL), "takes a function"),
        (lambda: pf.replay(KERNEL, KERNEL), "a kernel's .steps"),
        (lambda: pf.tune(pf.jit(lambda x: x)), 'parameters={"x": x}'),
        (lambda: pf.profile(lambda x: x, {"x": 1}), "Pass pf.jit("),
        (lambda: pf.tune(KERNEL, KERNEL), "Pass the recipe itself"),
    ],
)
def test_a_value_of_the_wrong_kind_says_what_to_pass(mistake, advice):
    with pytest.raises(pf.PolyfuseError) as caught:
        mistake()
    assert advice in str(caught.value)
