"""Integer sets over names, and their translation from and to expressions.

A *region* is an isl set whose dimensions are all parameters, inames included. isl matches
parameters by name, so regions combine without any bookkeeping of positions.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import islpy as isl
import pymbolic.primitives as p

from polyfuse.ir.expressions import (
    Expr,
    LinearForm,
    conjunction,
    is_integer,
    joined,
    linear_form,
    name_of,
    walk,
    weighted_sum,
)

Region: TypeAlias = Any
Affine: TypeAlias = Any
"""A piecewise quasi-affine function of names: an `isl.PwAff`."""

PARAM, SET, DIV = isl.dim_type.param, isl.dim_type.set, isl.dim_type.div
IN, OUT = isl.dim_type.in_, isl.dim_type.out
_NO_NAMES = isl.Space.params_alloc(isl.DEFAULT_CONTEXT, 0)
EVERYWHERE = isl.Set.universe(_NO_NAMES)
NOWHERE = isl.Set.empty(_NO_NAMES)
_MAX_PRODUCT_CASES = 256
_MAX_DIVIDING_CASES = 16
_MAX_RANGE_CASES = 4


def _value(number: int) -> Any:
    if abs(number) < 2**62:
        return isl.Val.int_from_si(isl.DEFAULT_CONTEXT, number)
    return isl.Val(str(number))


@lru_cache(maxsize=4096)
def _space(*names: str) -> Any:
    space = isl.Space.params_alloc(isl.DEFAULT_CONTEXT, len(names))
    for position, name in enumerate(names):
        space = space.set_dim_name(PARAM, position, name)
    return space


def names_in(region: Any) -> list[str]:
    """The names that constrain a region or enter an affine function."""
    return [
        region.get_dim_name(PARAM, i)
        for i in range(region.dim(PARAM))
        if region.involves_dims(PARAM, i, 1)
    ]


def intersect(regions: Iterable[Region]) -> Region:
    return reduce(isl.Set.intersect, regions, EVERYWHERE)


def coalesced(points: Any) -> Any:
    """A set or a relation in fewer pieces, or as it is where isl's own checks trip on it."""
    try:
        return points.coalesce()
    except isl.Error:
        return points


def unite(regions: Iterable[Region]) -> Region:
    return reduce(isl.Set.union, regions, NOWHERE).coalesce()


def without(region: Region, names: Iterable[str]) -> Region:
    """Project `names` out."""
    for name in names:
        position = region.find_dim_by_name(PARAM, name)
        if position >= 0:
            region = region.project_out(PARAM, position, 1)
    return region


def only(region: Region, names: Collection[str]) -> Region:
    """Project out everything but `names`."""
    return without(region, [name for name in region.get_var_names(PARAM) if name not in names])


def is_box(region: Region, names: Collection[str]) -> bool:
    """Whether the bounds of none of `names` depend on another of them."""
    sides = (without(region, set(names) - {name}) for name in names)
    return intersect(sides).is_subset(region)


def rename(region: Region, names: Mapping[str, str]) -> Region:
    return substitute(region, {old: p.Variable(new) for old, new in names.items() if old != new})


def substitute(region: Region, values: Mapping[str, Expr], context: Region | None = None) -> Region:
    """Replace names by affine expressions, all at once. `context` is as for `to_affine`."""
    ties = []
    for position, name in enumerate(region.get_var_names(PARAM)):
        if name in values:
            region = region.set_dim_name(PARAM, position, f"{name}'")
            value = to_affine(values[name], None, context)
            assert value is not None, values[name]
            ties.append(_from_form({f"{name}'": 1}).eq_set(value))
    return without(intersect([region, *ties]), [f"{name}'" for name in values]) if ties else region


def from_domain(domain: Any) -> Region:
    """A loopy domain, or any isl set with named dimensions, as a region."""
    region = domain.to_set() if isinstance(domain, isl.BasicSet) else domain
    return region.move_dims(PARAM, region.dim(PARAM), SET, 0, region.dim(SET)).params()


def over(region: Region, names: Sequence[str]) -> Any:
    """An isl set whose dimensions are `names`, in order. Other names stay parameters."""
    result = isl.Set.from_params(region.align_params(_space(*names)))
    return result.move_dims(SET, 0, PARAM, 0, len(names))


def in_one_iteration(relation: Any, depth: int) -> Any:
    """The pairs of instances that agree in their `depth` outermost loops."""
    for level in range(depth):
        relation = relation.equate(IN, level, OUT, level)
    return relation


def at_sizes(points: Any, sizes: Mapping[str, int]) -> Any:
    """A set or a relation with those of its parameters fixed."""
    for position, name in enumerate(points.get_var_names(PARAM)):
        if name in sizes:
            points = points.fix_val(PARAM, position, _value(int(sizes[name])))
    return points


def hull(region: Region) -> Region:
    """A convex superset, bounded by shifts of the region's own constraints."""
    region = region.coalesce()
    return region if region.n_basic_set() == 1 else region.simple_hull().to_set()


def _from_form(form: LinearForm) -> Affine:
    names = [name for name in form if name]
    aff = isl.Aff.zero_on_domain(isl.LocalSpace.from_space(_space(*names)))
    for position, name in enumerate(names):
        aff = aff.set_coefficient_val(PARAM, position, _value(form[name]))
    return isl.PwAff.from_aff(aff.set_constant_val(_value(form.get("", 0))))


def to_affine(
    expr: Expr, integers: Collection[str] | None = None, context: Region | None = None
) -> Affine | None:
    """`expr` as a quasi-affine function of `integers` (default: any name), or None.

    With a `context`, a product is affine case by case if one factor takes few values there.
    """
    form = linear_form(expr)
    if form is not None:
        known = integers is None or all(name in integers for name in form if name)
        return _from_form(form) if known else None
    if isinstance(expr, p.FloorDiv | p.Remainder):
        numerator, divisor = to_affine(expr.numerator, integers, context), expr.denominator
        if numerator is None or not is_integer(divisor) or divisor <= 0:
            return None
        if isinstance(expr, p.Remainder):
            return numerator.mod_val(_value(int(divisor)))
        return numerator.scale_down_val(_value(int(divisor))).floor()
    if isinstance(expr, p.If):
        taken = to_region(expr.condition, integers)
        then, else_ = (to_affine(arm, integers, context) for arm in (expr.then, expr.else_))
        if taken is None or then is None or else_ is None:
            return None
        return then.intersect_params(taken).union_add(else_.intersect_params(taken.complement()))
    if isinstance(expr, p.Call) and name_of(expr) == "abs" and len(expr.parameters) == 1:
        inner = to_affine(expr.parameters[0], integers, context)
        return None if inner is None else inner.max(inner.neg())
    if not isinstance(expr, p.Sum | p.Product | p.Min | p.Max):
        return None
    combine = {p.Sum: isl.PwAff.add, p.Min: isl.PwAff.min, p.Max: isl.PwAff.max}.get(type(expr))
    result = None
    for child in expr.children:
        part = to_affine(child, integers, context)
        if part is not None and result is not None:
            part = combine(result, part) if combine else _product(result, part, context)
        if part is None:
            return None
        result = part
    return result


def _product(a: Affine, b: Affine, context: Region | None) -> Affine | None:
    if a.is_cst() or b.is_cst():
        return a.mul(b)
    if context is None:
        return None
    # Enumerate a factor's names rather than its values: `min(c, n % 4)` has fewer cases that way.
    for few, other in ((a, b), (b, a)):
        for name in names_in(few):
            span = constant_range(context, name)
            if span is None or not 0 < len(span) <= _most_cases(other):
                continue
            cases = []
            for number in span:
                case = compare(p.Variable(name), "==", number)
                factor = few.intersect_params(case).gist_params(case)
                if not factor.is_cst():
                    factor = _by_value(factor, context.intersect(case))
                    if factor is None:
                        break
                cases.append(factor.mul(other).intersect_params(case))
            else:
                return reduce(isl.PwAff.union_add, cases)
    # After a skew, a factor such as `i - j` takes few values though its names take many.
    for few, other in ((a, b), (b, a)):
        if (factor := _by_value(few, context, _most_cases(other))) is not None:
            return factor.mul(other)
    return None


def _most_cases(function: Affine) -> int:
    """Cases that each hold a division cost isl far more."""
    divides = any(piece.dim(DIV) for _, piece in function.get_pieces())
    return _MAX_DIVIDING_CASES if divides else _MAX_PRODUCT_CASES


def _by_value(function: Affine, context: Region, limit: int = _MAX_PRODUCT_CASES) -> Affine | None:
    """`function` as one constant piece per value, if it takes few values in `context`."""
    span = constant_range(context.intersect(function.eq_set(_from_form({"'": 1}))), "'")
    if span is None or len(span) > limit:
        return None
    constants = [_from_form({"": number}) for number in span or [0]]
    return reduce(isl.PwAff.union_add, (c.intersect_params(function.eq_set(c)) for c in constants))


def compare(left: Expr, operator: str, right: Expr) -> Region:
    """Where a comparison of two affine expressions holds."""
    region = to_region(p.Comparison(left, operator, right))
    assert region is not None, (left, right)
    return region


def between(low: Expr, value: Expr, stop: Expr) -> Region:
    return compare(low, "<=", value).intersect(compare(value, "<", stop))


def inside(
    index: Expr,
    extent: Expr,
    integers: Collection[str] | None = None,
    context: Region | None = None,
) -> Region | None:
    """Where an index is in range, or None if that is not an affine condition in the context."""
    value, stop = to_affine(index, integers, context), to_affine(extent, integers)
    return None if value is None or stop is None else value.nonneg_set() & value.lt_set(stop)


def box(index: Iterable[Expr], shape: Iterable[Expr]) -> Region:
    """Where each index is from 0 up to its extent."""
    return intersect(between(0, value, extent) for value, extent in zip(index, shape))


def point(values: Mapping[str, int]) -> Region:
    """Where the names have these values."""
    return intersect(compare(p.Variable(name), "==", value) for name, value in values.items())


def in_range(first: Expr, name: str, stop: Expr) -> Region:
    """Where a loop's iname lies between its bounds, or a superset of that with few cases."""
    value = p.Variable(name)
    firsts = first.children if isinstance(first, p.Max) else [first]
    stops = stop.children if isinstance(stop, p.Min) else [stop]
    parts = [compare(bound, "<=", value) for bound in firsts if _is_plain(bound)]
    parts += [compare(value, "<", bound) for bound in stops if _is_plain(bound)]
    region = intersect(parts).coalesce()
    return region if region.n_basic_set() <= _MAX_RANGE_CASES else hull(region)


def _is_plain(bound: Expr) -> bool:
    """isl takes very long over the cases of many nested minima and maxima."""
    kinds = [type(node) for node in walk(bound)]
    is_nested = p.Min in kinds and p.Max in kinds
    return not is_nested or (
        p.FloorDiv not in kinds and kinds.count(p.Min) + kinds.count(p.Max) < 4
    )


def to_region(condition: Expr, integers: Collection[str] | None = None) -> Region | None:
    """Where `condition` holds, or None if it is not an affine condition on `integers`."""
    if isinstance(condition, bool):
        return EVERYWHERE if condition else NOWHERE
    if isinstance(condition, p.LogicalNot):
        inner = to_region(condition.child, integers)
        return None if inner is None else inner.complement()
    if isinstance(condition, p.LogicalAnd | p.LogicalOr):
        parts = [to_region(child, integers) for child in condition.children]
        if any(part is None for part in parts):
            return None
        return intersect(parts) if isinstance(condition, p.LogicalAnd) else unite(parts)
    if not isinstance(condition, p.Comparison):
        condition = p.Comparison(condition, "!=", 0)
    left, right = to_affine(condition.left, integers), to_affine(condition.right, integers)
    if left is None or right is None:
        return None
    return getattr(left, f"{condition.operator_to_name[condition.operator]}_set")(right)


def _terms(aff: Any) -> tuple[list[tuple[int, Expr]], int, int]:
    """An `isl.Aff` as weighted terms, a constant, and their common denominator."""
    denominator = aff.get_denominator_val()
    aff = aff.scale_val(denominator)
    terms = []
    for kind in (PARAM, DIV):
        for i in range(aff.dim(kind)):
            weight = aff.get_coefficient_val(kind, i).to_python()
            if weight and kind == PARAM:
                terms.append((weight, p.Variable(aff.get_dim_name(PARAM, i))))
            elif weight:
                terms.append((weight, aff_expression(aff.get_div(i))))
    terms.sort(key=lambda term: str(term[1]))
    return terms, aff.get_constant_val().to_python(), denominator.to_python()


def aff_expression(aff: Any) -> Expr:
    """The floor of an `isl.Aff`."""
    terms, constant, denominator = _terms(aff)
    total = weighted_sum(terms, constant)
    return total if denominator == 1 else p.FloorDiv(total, denominator)


def to_expression(function: Affine) -> Expr:
    """An expression that equals `function` wherever that is defined."""
    function = function.coalesce()
    pieces = function.get_pieces()
    if not pieces:
        return 0
    values = [aff_expression(aff) for _, aff in pieces]
    if len(pieces) == 1:
        return values[0]
    whole = [isl.PwAff.from_aff(aff) for _, aff in pieces]
    for node, loses in ((p.Max, function.lt_set), (p.Min, function.gt_set)):
        if all(loses(piece).is_empty() for piece in whole):
            return node(tuple(values))
    result = values[-1]
    for (where, _), value in zip(pieces[-2::-1], values[-2::-1]):
        result = p.If(to_condition(where.gist(function.domain())), value, result)
    return result


def simplest_in(region: Region, index: Expr, integers: Collection[str]) -> Expr:
    """An index without the divisions that the region settles, as in `(16*t + lane) % 16`."""
    function = to_affine(index, integers)
    return index if function is None else to_expression(function.gist_params(region))


def constraint_condition(constraint: Any) -> Expr:
    terms, constant, _ = _terms(constraint.get_aff())
    larger = [term for term in terms if term[0] > 0]
    smaller = [(-weight, expr) for weight, expr in terms if weight < 0]
    operator = "==" if constraint.is_equality() else "<="
    if operator == "<=" and constant < 0 and smaller:
        operator, constant = "<", constant + 1
    left, right = weighted_sum(smaller, max(-constant, 0)), weighted_sum(larger, max(constant, 0))
    if operator == "==" and is_integer(left):
        left, right = right, left
    return p.Comparison(left, operator, right)


def constraints(convex: Any) -> list[Any]:
    """The constraints of an `isl.BasicSet`, less those that only define a floor."""
    everything = convex.get_constraints()
    if not convex.dim(DIV):
        return everything
    return [c for c in everything if c.is_equality() or not c.is_div_constraint()]


def to_condition(region: Region) -> Expr:
    """A condition that holds exactly in `region`."""
    alternatives = [
        conjunction([constraint_condition(constraint) for constraint in constraints(convex)])
        for convex in region.compute_divs().coalesce().get_basic_sets()
    ]
    return joined(p.LogicalOr, alternatives) if alternatives else False


def constant_range(region: Region, name: str) -> range | None:
    """The values that `name` may take for any values of the rest, if both ends are constant."""
    values = over(region, [name])
    if values.is_empty():
        return range(0)
    low, high = values.dim_min_val(0), values.dim_max_val(0)
    return range(low.to_python(), high.to_python() + 1) if low.is_int() and high.is_int() else None


def range_of(region: Region, value: Expr) -> range | None:
    """The `constant_range` of an affine expression."""
    return constant_range(region.intersect(compare(p.Variable("'"), "==", value)), "'")


def extreme(region: Region, name: str, *, upper: bool) -> Affine | None:
    """The largest or least value of `name` as a function of the rest, or None if unbounded."""
    values = over(region, [name])
    has_bound = isl.Set.dim_has_upper_bound if upper else isl.Set.dim_has_lower_bound
    convex = values.remove_divs().get_basic_sets()
    if not all(has_bound(part.to_set(), SET, 0) or part.is_empty() for part in convex):
        return None
    return values.dim_max(0) if upper else values.dim_min(0)


def outer_bound(region: Region, name: str, *, upper: bool) -> Expr | None:
    """A simple expression of the other names that bounds `name`, or None if there is none.

    It is exact for convex regions without strides. Unlike `extreme`, it has no case analysis.
    """
    inner, outer = (p.Min, p.Max) if upper else (p.Max, p.Min)
    alternatives: list[Expr] = []
    for convex in region.remove_divs().coalesce().remove_redundancies().get_basic_sets():
        position = convex.get_space().find_dim_by_name(PARAM, name)
        bounds = []
        for constraint in convex.get_constraints() if position >= 0 else ():
            weight = constraint.get_coefficient_val(PARAM, position).to_python()
            if weight and (constraint.is_equality() or (weight < 0) == upper):
                rest = constraint.get_aff().set_coefficient_val(PARAM, position, _value(0))
                rest = (rest if weight < 0 else rest.neg()).scale_down_val(_value(abs(weight)))
                if not upper:
                    rest = rest.add_constant_val(_value(abs(weight) - 1).div(_value(abs(weight))))
                bounds.append(aff_expression(rest.floor() if rest.is_cst() else rest))
        if not bounds:
            return None
        alternatives.append(_combine(inner, bounds))
    return _combine(outer, alternatives) if alternatives else -int(upper)


def _combine(node: type, values: list[Expr]) -> Expr:
    """The Min or Max of `values`, keeping one of those that differ by a constant."""
    pick = min if node is p.Min else max
    best: dict[object, tuple[int, Expr]] = {}
    for value in values:
        form = linear_form(value)
        constant = 0 if form is None else form.pop("", 0)
        key = value if form is None else frozenset(form.items())
        best[key] = pick(best.get(key, (constant, value)), (constant, value), key=lambda b: b[0])
    kept = [value for _, value in best.values()]
    return joined(node, kept)
