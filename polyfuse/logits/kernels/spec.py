"""What a row kernel does, and the loops and variables that it needs for that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from polyfuse.adapter import GlobalArg, TemporaryVariable
from polyfuse.logits.kernels import philox

_SHORTEST_BLOCK = 128
_MAX_BLOCKS = 1024
"""A bound on the blocks of a row lets their summaries live on a stack, or in local memory."""
_MAX_HALVINGS = 288
"""Two float32 numbers are less than 2**129 apart, and at least 2**-149."""
_MAX_ATTEMPTS = 128
"""A rejection discards half of the candidates on average, so this many have odds below 1e-40."""
RUN = 33
"""How many weights one scan adds up. With an odd number, neighbouring scans use different banks."""


def _scan_domains(array: str, exists: str) -> list[str]:
    """The loops over the runs of an array, over each run, and over the runs again."""
    run, step, link = (f"{array}_{role}" for role in ("run", "step", "link"))
    first, each, linked = (f"({RUN}*{run})", f"({RUN}*{run} + {step})", f"({RUN}*{link})")
    return [
        f"{{[{run},{step}]: 0<={run} and {exists.format(first)} and 0<={step}<{RUN} "
        f"and {exists.format(each)}}}",
        f"{{[{link}]: 0<={link} and {exists.format(linked)}}}",
    ]


def block_length(vocabulary: int) -> int:
    return max(_SHORTEST_BLOCK, 1 << ((vocabulary - 1) // _MAX_BLOCKS).bit_length())


@dataclass(frozen=True)
class RowSpec:
    reads: str
    """Either "logits" or "probs"."""
    writes: str
    """One of those, or "indices"."""
    has_temperature: bool
    filters: tuple[tuple[str, str], ...]
    """Each one's kind ("top_k", "top_p" or "min_p") and the name of its argument, in order."""
    block: int
    has_indices: bool = False
    has_row_seeds: bool = False

    @property
    def name(self) -> str:
        steps = ["temperature"] * self.has_temperature + [kind for kind, _ in self.filters]
        return "_".join([self.reads, *steps, "to", self.writes])

    @property
    def assumptions(self) -> str:
        return f"1 <= m <= {self.block * _MAX_BLOCKS}"

    @property
    def domains(self) -> list[str]:
        """As loops of one iteration, indices from data are provably inside their arrays."""
        length = self.block
        domains = [
            f"{{[i]: 0<=i<{self._output_rows}}}",
            *["{[row]: row = source and 0<=row<n}"] * self.has_indices,
            "{[j]: 0<=j<m}",
            f"{{[block,token]: 0<={length}*block<m and 0<=token<{length} "
            f"and {length}*block + token < m}}",
            f"{{[summary]: 0<={length}*summary<m}}",
            f"{{[halving]: 0<=halving<{_MAX_HALVINGS}}}",
        ]
        if self.writes != "indices":
            return domains
        return [
            *domains,
            f"{{[attempt]: 0<=attempt<{_MAX_ATTEMPTS}}}",
            philox.DOMAIN,
            f"{{[slot]: 0<=slot<{length}}}",
            *_scan_domains("masses", f"{length}*{{}} < m"),
            *_scan_domains("weights", f"{{}} < {length}"),
            f"{{[own,member]: own = chosen and 0<={length}*own<m and 0<=member<{length} "
            f"and {length}*own + member < m}}",
            "{[place]: place = candidate and 0<=place<m}",
        ]

    @property
    def declarations(self) -> list[Any]:
        def per_row(name: str, dtype: Any, rows: str = "n") -> Any:
            return GlobalArg(name, dtype, shape=rows)

        def scratch(name: str, length: int) -> Any:
            return TemporaryVariable(name, np.float32, shape=(length,))

        declared = [GlobalArg("x", shape="n,m"), scratch("tops", _MAX_BLOCKS)]
        declared += [per_row("temperature", np.float32)] * self.has_temperature
        declared += [per_row(n, np.int32 if k == "top_k" else np.float32) for k, n in self.filters]
        declared += [scratch("masses", _MAX_BLOCKS)] * (self.writes != "logits")
        if self.writes != "indices":
            result = GlobalArg("y", np.float32, shape="n,m")
            return [*declared, result, per_row("status", np.int32), ...]
        rows, runs = self._output_rows, -(-max(_MAX_BLOCKS, self.block) // RUN)
        declared += [per_row("indices", np.int32, rows)] * self.has_indices
        declared += [per_row("seed", np.uint64, rows), per_row("y", np.int32, rows)]
        return [*declared, scratch("weights", self.block), scratch("starts", runs), ...]

    @property
    def _output_rows(self) -> str:
        return "draws" if self.has_indices else "n"
