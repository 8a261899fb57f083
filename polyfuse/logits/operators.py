"""The sampling operators. Any run of them that may be fused lowers to one row kernel."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from polyfuse.errors import ArgumentError
from polyfuse.frontend.creation import make_kernel
from polyfuse.ir.kernel import Kernel
from polyfuse.logits import parameters as named
from polyfuse.logits.kernels.rows import row_kernel
from polyfuse.logits.kernels.schedule import schedule_rows
from polyfuse.logits.kernels.spec import RowSpec, block_length
from polyfuse.logits.types import INDICES, LOGITS, PROBS
from polyfuse.pipeline import Compiler, Operator
from polyfuse.pipeline.operators import Fused

SAMPLING = Compiler(input_types=(LOGITS, PROBS))
"""It holds the default rules and checks."""


class RowOperator(Operator):
    """An operator that the row kernel knows. Its parameters say what the kernel has to do."""

    family = SAMPLING
    input_type: Any
    output_type: Any
    _scheduler = staticmethod(schedule_rows)
    _recomputes_input = _is_dense = True

    def __init_subclass__(cls) -> None:
        # What is known of the row kernel says nothing of a subclass's own.
        if cls.lower is not RowOperator.lower:
            cls._is_elementwise = cls._is_dense = False

    def variant(self, shape: tuple[int, ...], ranks: Mapping[str, int]) -> tuple[Hashable, ...]:
        require_rows(shape)
        return block_length(shape[1]), "indices" in ranks, bool(ranks.get("seed"))

    def lower(self, *variant: Any) -> Kernel:
        kinds = {name: parameter.name for name, parameter in self.arguments.items()}
        filters = tuple((k, name) for name, k in kinds.items() if k in ("top_k", "top_p", "min_p"))
        types = self.input_type.value, self.output_type.value
        return row_kernel(RowSpec(*types, "temperature" in kinds, filters, *variant))


class Temperature(RowOperator):
    """Divides logits by `temperature`. At 0 it keeps only the first largest logit."""

    input_type = LOGITS
    parameters = (named.TEMPERATURE,)
    _is_elementwise = True

    def __init__(self, temperature: Any = None, **unknown: Any) -> None:
        super().__init__(temperature=temperature, **unknown)


class Softmax(RowOperator):
    """Turns logits into probabilities."""

    input_type, output_type = LOGITS, PROBS


class TopK(RowOperator):
    """Keeps every value at least as large as the `top_k`-th largest, so ties survive.

    0 and -1 keep all.
    With `joint_topk_topp`, the `TopP` that follows sees the distribution before this filter.
    """

    input_type = (LOGITS, PROBS)
    parameters = (named.TOP_K,)

    def __init__(self, top_k: Any = None, *, joint_topk_topp: bool = False, **unknown: Any) -> None:
        if not isinstance(joint_topk_topp, bool):
            raise ArgumentError(f"joint_topk_topp must be True or False, not {joint_topk_topp!r}.")
        super().__init__(top_k=top_k, **unknown)
        self.joint_topk_topp = joint_topk_topp


class TopP(RowOperator):
    """Keeps a token if the mass of the strictly likelier tokens is below `top_p`."""

    input_type = PROBS
    parameters = (named.TOP_P,)

    def __init__(self, top_p: Any = None, **unknown: Any) -> None:
        super().__init__(top_p=top_p, **unknown)


class MinP(RowOperator):
    """Keeps the probabilities of at least `min_p` times the row's largest."""

    input_type = PROBS
    parameters = (named.MIN_P,)

    def __init__(self, min_p: Any = None, **unknown: Any) -> None:
        super().__init__(min_p=min_p, **unknown)


class Sample(RowOperator):
    """Draws an int32 id from each row, or from the rows that `indices` lists.

    `seed` is an integer, one for each id, or a generator of NumPy or PyTorch.
    One seed always gives the same ids, so `deterministic=False` changes nothing.
    """

    input_type, output_type = (LOGITS, PROBS), INDICES
    parameters = (named.SEED, named.ROW_INDICES)
    _output_is_status = True

    def __init__(self, deterministic: bool = True, **values: Any) -> None:
        if not isinstance(deterministic, bool):
            raise ArgumentError(f"deterministic must be True or False, not {deterministic!r}.")
        super().__init__(**values)


class SelectRows(Operator):
    """`indices` for a pipeline that doesn't end in a draw."""

    parameters = (named.ROW_INDICES,)

    def lower(self, *variant: Any) -> Kernel:
        return make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i,j] = x[indices[i],j]")


class FusedRows(Fused, RowOperator):
    def __init__(self, parts: Iterable[Operator]) -> None:
        super().__init__(op for p in parts for op in (p.parts if isinstance(p, FusedRows) else [p]))


class FusedSoftmax(FusedRows):
    """A temperature and a softmax."""


class FusedSample(FusedRows):
    """A draw, with the operators before it."""


def require_rows(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        hint = " For one row, pass row[None]." if len(shape) == 1 else ""
        raise ArgumentError(
            f"The input must have the shape (batch, vocabulary), not {shape}.{hint}"
        )
    if not 0 < shape[1] < 2**31:
        raise ArgumentError(f"The vocabulary must have from 1 to 2**31 - 1 tokens, not {shape[1]}.")
