"""Random calls of the public transforms."""

from dataclasses import dataclass, field

import polyfuse as pf
from polyfuse.ir import tags

TAGS = ["g.0", "g.0", "g.1", "l.0", "l.0", "l.1", "vec", "vec", "ilp", "unr"]


@dataclass(frozen=True)
class Step:
    name: str
    args: tuple
    kwargs: dict = field(default_factory=dict)

    def __call__(self, kernel):
        return getattr(pf, self.name)(kernel, *self.args, **self.kwargs)

    def __str__(self):
        arguments = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"pf.{self.name}({', '.join(['k', *arguments])})"


def random_step(rng, kernel):
    """A call that is likely to apply to the kernel, whether or not it is legal."""
    nest = kernel.nest
    statement = rng.choice([s for s in nest.statements if s.loops and s.target is not None])
    loops, within = list(statement.loops), f"id:{statement.instruction}"
    iname, other = rng.choice(loops), rng.choice(kernel.inames)
    start = rng.randrange(max(len(loops) - 1, 1))
    pair = loops[start : start + 2]
    inner = loops[rng.randrange(len(loops)) :]
    elsewhere = rng.choice([i for i in kernel.inames if i not in loops] or [other])
    arrays = sorted(statement.reads & nest.arrays.keys() - nest.accumulators.keys())
    array = rng.choice([name for name in arrays if not name.startswith("w")] or arrays or ["x"])
    temporary = rng.choice(sorted(kernel.entry.temporary_variables) or ["t"])
    fresh, second = (f"{letter}{len(kernel.steps)}" for letter in "pq")
    length = rng.choice([2, 2, 3, 4])
    has_local = any(tags.is_local(nest.tags[name]) for name in loops)
    copy_tag = {"default_tag": "l.auto"} if rng.random() < (0.6 if has_local else 0.1) else {}

    def step(name, *args, **kwargs):
        return Step(name, args, kwargs)

    def mapped(*images):
        equations = " and ".join(f"{n} = {image}" for n, image in zip((fresh, second), images))
        new = ",".join((fresh, second)[: len(images)])
        return step("map_domain", f"{{[{','.join(pair[: len(images)])}] -> [{new}]: {equations}}}")

    choices = [
        (3, step("split_iname", iname, length)),
        (1, step("split_iname", iname, length, within=within)),
        (2, step("split_iname", iname, length, inner_tag=rng.choice(TAGS[3:]))),
        (1, step("split_iname", iname, length, outer_tag="g.0", inner_tag="l.0")),
        (1, step("chunk_iname", iname, length)),
        (6, step("tag_inames", {iname: rng.choice(TAGS)})),
        (1, step("shift", iname, rng.choice([-1, 1, 2, "n"]))),
        (3, step("shift", iname, rng.choice([-2, -1, 1, 2, "n"]), within=within)),
        (2, mapped(rng.choice([f"-{pair[0]}", f"n - {pair[0]}", f"2*{pair[0]} + 1"]))),
        (1, step("rename_iname", iname, fresh, within=within)),
        (3, step("rename_iname", iname, elsewhere, existing_ok=True)),
        (2, step("duplicate_inames", ",".join(inner), within=within)),
        (2, step("distribute", iname)),
        (3, step("fuse_loops", elsewhere, iname)),
        (4, step("add_prefetch", array, inner, **copy_tag)),
        (1, step("add_prefetch", array, inner, fetch_bounding_box=True)),
        (3, step("buffer_array", statement.writes, inner, **copy_tag)),
        (1, step("unroll_and_jam", iname, 2, separate=rng.random() < 0.5)),
        (1, step("separate_full_tiles", loops[-1])),
        (1, step("add_inames_for_unused_hw_axes")),
        (1, step("assume", rng.choice(["n mod 2 = 0", "n >= 3", "m <= 2", "n = m"]))),
    ]
    if len(pair) == 2:
        first, last = pair
        images = [(last, first), (f"{first} + {last}", last), (first, f"{last} - {first}")]
        choices += [
            (8, step("prioritize_loops", rng.sample(loops, rng.randint(2, len(loops))))),
            (2, step("skew", last, first, rng.choice([-1, 1, 1, 2]))),
            (1, step("skew", first, last)),
            (2, step("join_inames", rng.choice([pair, pair[::-1]]))),
            (2, mapped(*rng.choice(images))),
            (
                3,
                step(
                    "tile", {first: length, last: rng.choice([2, 3])}, separate=rng.random() < 0.3
                ),
            ),
        ]
    if kernel.entry.substitutions:
        rule = rng.choice(sorted(kernel.entry.substitutions))
        choices.append((8, step("precompute", rule, inner, **copy_tag)))
    if kernel.entry.temporary_variables:
        space = rng.choice(["private", "local", "global"])
        choices += [
            (3, step("assignment_to_subst", temporary)),
            (3, step("privatize_temporaries_with_inames", iname)),
            (1, step("set_temporary_address_space", temporary, space)),
        ]
    if statement.part:
        choices += [
            (3, step("realize_reduction")),
            (2, step("split_reduction_outward", pair[0])),
            (2, step("split_reduction_inward", pair[-1])),
        ]
    weights, steps = zip(*choices)
    return rng.choices(steps, weights)[0]
