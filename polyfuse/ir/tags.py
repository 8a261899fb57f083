"""Loop tags, as the strings that users write."""

from __future__ import annotations

from typing import Any

from pytools.tag import Tag, UniqueTag, tag_dataclass

from polyfuse.adapter.domains import domains_of
from polyfuse.adapter.tags import (
    AutoLocalInameTagBase,
    GroupInameTag,
    IlpBaseTag,
    LocalInameTag,
    LoopedIlpTag,
    UnrolledIlpTag,
    UnrollHintTag,
    UnrollTag,
    VectorizeTag,
)


@tag_dataclass
class FromAuto(Tag):
    """The loop's hardware tag was chosen for `l.auto`, and gives way to a split or a join."""

    iname: str
    """The loop that was tagged, which may have been split to fit the group."""


@tag_dataclass
class Occupancy(UniqueTag):
    """The launch that has this loop counts on so many groups sharing each core of a GPU."""

    groups_per_core: int


def tag_name(kernel: Any, iname: str) -> str | None:
    """How the loopy kernel implements `iname`: "g.0", "l.1", "vec", "unr", ... or None."""
    for tag in kernel.iname_tags(iname):
        if isinstance(tag, GroupInameTag):
            return f"g.{tag.axis}"
        if isinstance(tag, LocalInameTag):
            return f"l.{tag.axis}"
        if isinstance(tag, UnrollHintTag):
            return "unr_hint" if tag.value is None else f"unr_hint.{tag.value}"
        for kind, name in _NAMES:
            if isinstance(tag, kind):
                return name
    return None


_NAMES = (
    (VectorizeTag, "vec"),
    (UnrolledIlpTag, "ilp"),
    (LoopedIlpTag, "ilp.seq"),
    (UnrollTag, "unr"),
    (AutoLocalInameTagBase, "l.auto"),
)


def is_group(tag: str | None) -> bool:
    return tag is not None and tag.startswith("g.")


def is_local(tag: str | None) -> bool:
    return tag is not None and tag.startswith("l.")


def is_hardware(tag: str | None) -> bool:
    return is_group(tag) or is_local(tag)


def is_ilp(tag: str | None) -> bool:
    return tag in ("ilp", "ilp.seq")


def is_parallel(tag: str | None) -> bool:
    """Whether the iterations of such a loop may run at once."""
    return is_hardware(tag) or is_ilp(tag) or tag == "vec"


def has_work_items(kernel: Any) -> bool:
    """Of a loopy kernel."""
    return any(is_local(tag_name(kernel, iname)) for iname in kernel.inames)


def without_ilp_around_bounds(kernel: Any) -> Any:
    """Iterations that each compute a bound for an inner loop can't share it. They are unrolled."""
    bounds = {name for domain in domains_of(kernel) for name in domain.get_var_dict()}
    writers = (i for i in kernel.instructions if not bounds.isdisjoint(i.assignee_var_names()))
    inames = dict(kernel.inames)
    for name in {name for insn in writers for name in insn.within_inames}:
        if is_ilp(tag := tag_name(kernel, name)):
            rest = inames[name].without_tags(inames[name].tags_of_type(IlpBaseTag))
            inames[name] = rest.tagged(UnrollTag()) if tag == "ilp" else rest
    return kernel if inames == kernel.inames else kernel.copy(inames=inames)
