"""The constraints of a kernel's domains as they were written, before isl merges them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import Any

import islpy as isl
import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from polyfuse.errors import KernelError
from polyfuse.frontend.characters import as_ascii
from polyfuse.frontend.parser import parse_expression
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, free_names
from polyfuse.ir.regions import PARAM, SET, Region

_DOMAIN = re.compile(
    r"\s*(?:\[(?P<parameters>[^\]]*)\]\s*->\s*)?"
    r"\{\s*(?:\w*\s*\[(?P<inames>[^\]]*)\])?\s*(?::(?P<constraints>.*))?\}\s*",
    re.DOTALL,
)
_NAME = re.compile(r"\b[A-Za-z_]\w*")
_ISL_WORDS = frozenset(
    "exists and or implies not infty infinity min max rat true false "  # noqa: SIM905
    "ceild floord mod ceil floor".split()
)
_ELEMENT = re.compile(rf"\b(?!(?:{'|'.join(sorted(_ISL_WORDS))})\b)[A-Za-z_]\w*\[")
_AND, _LOOSER = r"\band\b|&&?|/\\", r"\b(?:or|implies)\b|\|\|?|\\/"
_COMPARISON = r"<=|>=|!=|==?|<|>"


def _split(text: str, separator: str) -> list[str]:
    """Split outside brackets. The separators stay, at the odd positions."""
    parts, start, depth = [], 0, 0
    for match in re.finditer(rf"[(\[]|[)\]]|{separator}", text):
        if match[0] in "([)]":
            depth += 1 if match[0] in "([" else -1
        elif depth == 0:
            parts += [text[start : match.start()], match[0]]
            start = match.end()
    return [*parts, text[start:]]


def _atoms(text: str) -> Iterator[str]:
    """The single comparisons in a conjunction. Anything else stays in one piece."""
    text = text.strip()
    head, *quantified = _split(text, r"\bexists\b(?!\s*\()")
    if len(_split(head, _LOOSER)) > 1:
        yield text
    elif quantified:
        yield from (atom for part in _split(head, _AND)[:-1:2] for atom in _atoms(part))
        yield _split(head, _AND)[-1] + "".join(quantified)
    elif len(conjuncts := _split(text, _AND)) > 1:
        yield from (atom for part in conjuncts[::2] for atom in _atoms(part))
    elif len(chain := _split(text, _COMPARISON)) > 1 and not text.startswith("not"):
        for left, operator, right in zip(chain[::2], chain[1::2], chain[2::2]):
            for a, b in product(_split(left, ",")[::2], _split(right, ",")[::2]):
                yield f"{a} {operator.replace('==', '=')} {b}"
    elif text.startswith("(") and text.endswith(")"):
        yield from _atoms(text[1:-1])
    else:
        yield text


def _check_commas(text: str, inames: Collection[str], domain: str) -> None:
    """isl reads `0<=i<n, 0<=j<m` as one chain, in which `i` is less than both `n` and 0."""
    text = re.sub(r"\bexists\s*(\(?)[^:]*:", r" and \1", text)
    for part in _split(text, rf"{_AND}|{_LOOSER}|\bnot\b")[::2]:
        chain = [_split(side, ",")[::2] for side in _split(part, _COMPARISON)[::2]]
        if len(chain) == 1 and part.strip().startswith("("):
            _check_commas(part.strip()[1:-1], inames, domain)
        if _joins_constraints([["".join(each.split()) for each in side] for side in chain], inames):
            raise KernelError(
                f"In {domain!r}, a comma stands between constraints. Join them with `and`: a comma "
                "lists the names that share a bound, as in `0<=i,j<n`."
            )


def _joins_constraints(chain: Sequence[Sequence[str]], inames: Collection[str]) -> bool:
    def varies(term: str) -> bool:
        return any(name in inames for name in re.findall(r"[A-Za-z_]\w*", term))

    is_range = len(chain) == 3 and not any(map(varies, (*chain[0], *chain[2])))
    for before, listed, after in zip(chain, chain[1:], chain[2:]):
        for term in listed if len(listed) > 1 else ():
            is_number = not re.search("[A-Za-z_]", term)
            if is_number or term in (*before, *after) or not (is_range or varies(term)):
                return True
    return False


def _read_constraint(text: str, domain: str) -> Region:
    quantified = re.findall(r"\bexists\s*\(?([^:]*):", text)
    bound = {_NAME.findall(part)[0] for names in quantified for part in _split(names, ",")[::2]}
    # `2n` is isl's way to write 2*n. It would read `1e3` and `1_000` as such products too.
    for number in re.findall(r"\b\d+(?:[eE]\d+|(?:_\d+)+)\b", text):
        raise KernelError(f"In the domain {domain!r}, write `{number}` in plain digits.")
    spaced = re.sub(r"\b(\d+)([A-Za-z_])", r"\1 \2", text)
    names = sorted(set(_NAME.findall(spaced)) - _ISL_WORDS - bound)
    try:
        return isl.Set(f"[{', '.join(names)}] -> {{ : {text} }}")
    except isl.Error as error:
        raise KernelError(
            f"syntax error in the domain {domain!r}, at `{' '.join(text.split())}`. A constraint "
            "compares sums of integer multiples of inames and sizes."
        ) from error


class WrittenDomains:
    """The inames and constraints of the domains that were given to `make_kernel`."""

    def __init__(self, domains: Any, taken: Collection[str] = ()) -> None:
        """`taken` are the names that the rest of the kernel uses."""
        self.inames: list[str] = []
        self.elements: dict[str, Expr] = {}
        """The array elements in the constraints, by the names that stand for them there."""
        self._fresh_name = UniqueNameGenerator({*taken, *_NAME.findall(str(domains))})
        self.parents: dict[str, set[str]] = {}
        """The other names in each iname's domain. Those that are inames enclose it."""
        self._constraints: list[tuple[set[str], Region]] = []
        self._known: dict[frozenset[str], Region] = {}
        for domain in domains if isinstance(domains, list | tuple) else [domains]:
            inames, constraints = self._read(domain, self.inames)
            for iname in inames:
                if iname in self.inames:
                    raise KernelError(f"The domains define the iname {iname!r} twice.")
                self.inames.append(iname)
            named = [(set(c.get_var_names(PARAM)), c) for c in constraints]
            others = set().union(*(names for names, _ in named)).difference(inames)
            self.parents.update(dict.fromkeys(inames, others))
            self._constraints += named
        self.parameters = set().union(*self.parents.values()).difference(self.inames)
        self._check_parameters()
        self._check_elements()

    def elements_bounding(self, iname: str) -> list[str]:
        return [
            name
            for name, element in self.elements.items()
            if iname not in free_names(element)
            and any({name, iname} <= names for names, _ in self._constraints)
        ]

    def enclosing(self, loops: Collection[str]) -> set[str]:
        """The inames on which these loops' bounds from data depend."""
        bounds = [self.elements[name] for iname in loops for name in self.elements_bounding(iname)]
        outer = free_names(tuple(bounds)).intersection(self.inames).difference(loops)
        return outer and outer | self.enclosing({*loops, *outer})

    def _check_elements(self) -> None:
        for name, element in self.elements.items():
            if not any(name in self.elements_bounding(iname) for iname in self.inames):
                raise KernelError(
                    f"In the domain, `{element}` bounds no loop but those that index it. Write "
                    "that condition as an `if`."
                )

    def _with_named_elements(self, text: str) -> str:
        """isl knows no arrays."""
        while found := _ELEMENT.search(text):
            ends = (end for end in range(found.end(), len(text) + 1) if text[end - 1] == "]")
            parts = (text[found.start() : end] for end in ends)
            spelled = next((s for s in parts if s.count("[") == s.count("]")), text)
            element = parse_expression(spelled)
            name = next((n for n, known in self.elements.items() if known == element), None)
            name = name or self._fresh_name(re.sub(r"\W+", "_", spelled).strip("_"))
            self.elements[name] = element
            text = text[: found.start()] + name + text[found.start() + len(spelled) :]
        return text

    def _check_parameters(self) -> None:
        """In `0<=i<n and 0<=j<ii`, the size `ii` would be taken from a shape."""
        for iname in (iname for iname in self.inames if 2 * iname in self.parameters):
            if not any({iname, 2 * iname} <= names for names, _ in self._constraints):
                raise KernelError(
                    f"The domain has no iname {2 * iname!r}. Did you mean {iname!r}? If it is a "
                    "size, give it another name."
                )

    def _read(self, domain: Any, outer: Sequence[str]) -> tuple[list[str], list[Region]]:
        if isinstance(domain, isl.BasicSet | isl.Set):
            whole = regions.from_domain(domain).coalesce()
            parts = [whole]
            if whole.n_basic_set() == 1:
                each = regions.constraints(whole.compute_divs().get_basic_sets()[0])
                parts = [isl.BasicSet.from_constraint(c).to_set() for c in each]
            return domain.get_var_names(SET), [regions.only(r, regions.names_in(r)) for r in parts]
        match = _DOMAIN.fullmatch(as_ascii(domain)) if isinstance(domain, str) else None
        inames = (
            [n.strip() for n in (match["inames"] or "").split(",") if n.strip()] if match else []
        )
        if match is None or not all(name.isidentifier() for name in inames):
            raise KernelError(
                f'syntax error in the domain {domain!r}. Write it like "{{[i,j]: 0<=i<n and '
                '0<=j<m}".'
            )
        text = (match["constraints"] or "").strip().rstrip(";")
        if wrong := re.search(r"=[<>!]|;", text):
            right = "and" if wrong[0] == ";" else wrong[0][::-1]
            raise KernelError(
                f"syntax error in the domain {domain!r}: write `{right}` for `{wrong[0]}`."
            )
        text = self._with_named_elements(text)
        _check_commas(text, [*outer, *inames], domain)
        return inames, [_read_constraint(atom, domain) for atom in (_atoms(text) if text else ())]

    def is_contradictory(self, loops: frozenset[str]) -> bool:
        """Whether the loops are empty at all sizes. `0<=i<0` is empty on purpose."""
        own = [(names, c) for names, c in self._constraints if names & loops]
        own = [(names, c) for names, c in own if names.isdisjoint(set(self.inames) - loops)]
        if not regions.intersect(c for _, c in own).is_empty():
            return False
        for iname in loops:
            ends = [c for names, c in own if names == {iname}]
            if len(ends) == 2 and ends[0].complement().is_equal(ends[1]):
                return False
        return True

    def region(self, loops: frozenset[str], temporaries: Sequence[str] = ()) -> Region:
        """The constraints on `loops` and the sizes alone, plus a projected bound where needed."""
        if loops not in self._known:
            foreign = set(self.inames) - loops
            region = regions.intersect(
                constraint
                for names, constraint in self._constraints
                if names.isdisjoint(foreign) and (names & loops or names.isdisjoint(temporaries))
            )
            for iname, upper in product(sorted(loops), (False, True)):
                if not self._is_bounded(region, loops, iname, upper):
                    region = region.intersect(self._projected_bound(iname, upper))
            for iname, upper in product(sorted(loops), (False, True)):
                if not self._is_bounded(region, loops, iname, upper):
                    side = "upper" if upper else "lower"
                    raise KernelError(f"The domain gives the loop {iname!r} no {side} bound.")
            self._known[loops] = region
        return self._known[loops]

    @staticmethod
    def _is_bounded(region: Region, loops: frozenset[str], iname: str, upper: bool) -> bool:
        alone = regions.without(region, loops - {iname})
        return regions.outer_bound(alone, iname, upper=upper) is not None

    def _projected_bound(self, iname: str, upper: bool) -> Region:
        linked, inames = {iname}, set(self.inames)
        for _ in self.inames:
            linked = linked.union(*(n & inames for n, _ in self._constraints if n & linked))
        whole = regions.intersect(c for names, c in self._constraints if names & linked)
        bound = regions.outer_bound(regions.without(whole, inames - {iname}), iname, upper=upper)
        if bound is None:
            return regions.EVERYWHERE
        return regions.compare(p.Variable(iname), "<=" if upper else ">=", bound)
