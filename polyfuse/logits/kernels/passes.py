"""The passes over a row, as text in the kernel language."""

from __future__ import annotations

from itertools import count

from polyfuse.logits.kernels.spec import RowSpec


class Row:
    """Writes the statements that read one row of `x`."""

    def __init__(self, spec: RowSpec) -> None:
        self.spec, self.holds_logits = spec, spec.reads == "logits"
        self._index = "row" if spec.has_indices else "i"
        self._numbers = count()
        self.domains = spec.domains

    def fresh(self, name: str) -> str:
        """A name for a temporary of one loop, which can then be private to that loop."""
        return f"{name}{next(self._numbers)}"

    def only_if(self, condition: str, body: str) -> str:
        """A loop of one iteration or none. Unlike an `if`, it skips loops and barriers whole."""
        flag = self.fresh("flag")
        self.domains.append(f"{{[if_{flag}]: 0 = if_{flag} < {flag}}}")
        return f"<int32> {flag} = {condition} \n for if_{flag} \n {body} \n end"

    def parameter(self, name: str) -> str:
        return f"{name}[{self._index}]"

    def load(self, position: str) -> tuple[str, str]:
        """A new temporary, and the statement that reads a token's value into it.

        An operator that is fused in is computed there. In a statement of its own, it can't merge
        with a sum into a multiply-add, so it rounds alike in every pass.
        """
        value = self.fresh("value")
        return value, f"<float32> {value} = x[{self._index}, {position}]"

    def weight(self, value: str) -> str:
        """A token's probability, up to the row's factor."""
        if not self.holds_logits:
            return f"({value}*scale)"
        gap = f"({value} - peak)"
        return f"exp({gap}/divisor)" if self.spec.has_temperature else f"exp({gap})"

    def survey(self) -> str:
        """The blocks' `tops`, the row's `peak`, and a `bar` that all possible tokens are above.

        Nothing is above the bar of a bad row. A greedy row keeps only the ties for its peak.
        """
        value, load = self.load(f"{self.spec.block}*block + token")
        checked = value if self.holds_logits else f"NAN if {value} < 0 else {value}"
        has_top_k = any(kind == "top_k" for kind, _ in self.spec.filters)
        impossible = "-INFINITY" if self.holds_logits else "0"
        parts = [
            f"""
            <float32> peak = -INFINITY
            {"<float32> lowest_top = INFINITY" * has_top_k}
            for block
                <float32> top = -INFINITY
                for token
                    {load}
                    top = max(top, {checked})
                end
                tops[block] = top
                peak = max(peak, top)
                {"lowest_top = min(lowest_top, top)" * has_top_k}
            end
            <> is_good = {impossible} < peak < INFINITY
            <float32> bar = {impossible} if is_good else INFINITY
        """
        ]
        if not self.holds_logits:
            # A power of two scales exactly, and keeps the sums clear of subnormals and overflow.
            small, large = 2.0**-64, 2.0**64
            scale = f"{large} if peak < {small} else ({small} if peak > {large} else 1)"
            parts.append(f"<float32> scale = {scale}")
        if self.spec.has_temperature:
            temperature = self.parameter("temperature")
            parts.append(f"""
                <> is_greedy = is_good and {temperature} == 0
                <float32> divisor = 1 if is_greedy else {temperature}
                bar = nextafter(peak, -INFINITY) if is_greedy else bar
            """)
        return "\n".join(parts)

    def masses(self, level: str, *, with_neighbours: bool = False) -> str:
        """Each block's weight above a level, in `masses`, and their `total`."""
        return f"""
            {self._above(level, "masses[block] =", is_count=False, neighbours=with_neighbours)}
            <float32> total = sum(summary, masses[summary])
        """

    def count(self, level: str) -> str:
        """How many values are `larger` than a level, and its neighbours."""
        return f"""
            <int32> larger = 0
            {self._above(level, "larger = larger +", is_count=True, neighbours=True)}
        """

    def _above(self, level: str, store: str, *, is_count: bool, neighbours: bool) -> str:
        """The neighbours are the nearest values `above` the level, and at or `below` it."""
        value, load = self.load(f"{self.spec.block}*block + token")
        part = self.fresh("part")
        dtype, term = ("int32", "1") if is_count else ("float32", self.weight(value))
        for_row = for_block = for_token = ""
        if neighbours:
            for_row = "<float32> above = INFINITY \n <float32> below = -INFINITY"
            for_block = f"below = max(below, -INFINITY if tops[block] > {level} else tops[block])"
            for_token = f"""
                above = min(above, {value} if {value} > {level} else INFINITY)
                below = max(below, -INFINITY if {value} > {level} else {value})
            """
        tokens = f"""
            for token
                {load}
                {part} = {part} + ({term} if {value} > {level} else 0)
                {for_token}
            end
        """
        return f"""
            {for_row}
            for block
                <{dtype}> {part} = 0
                {self.only_if(f"tops[block] > {level}", tokens)}
                {for_block}
                {store} {part}
            end
        """
