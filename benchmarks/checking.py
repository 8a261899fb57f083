"""The time that a checked transform takes, and how it grows with the number of statements."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator

import polyfuse as pf
from benchmarks.harness import Options, Row

Step = Callable[[pf.Kernel], pf.Kernel]

# Four kernels of the PolyBench suite, written from their definitions.
KERNELS = {
    "3mm": (
        "{[i,j,k]: 0<=i,j,k<n}",
        """
        for i,j
            <> e[i,j] = sum(k, a[i,k]*b[k,j])
        end
        for i,j
            <> f[i,j] = sum(k, c[i,k]*d[k,j])
        end
        for i,j
            g[i,j] = sum(k, e[i,k]*f[k,j])
        end
        """,
    ),
    "fdtd-2d": (
        "{[t,i,j]: 0<=t<steps and 0<=i<n and 0<=j<m}",
        """
        for t
            for i,j
                ey[i,j] = source[t] if i == 0 else ey[i,j] - 0.5*(hz[i,j] - hz[i-1,j])  {dep=*}
            end
            for i,j
                ex[i,j] = ex[i,j] - 0.5*(hz[i,j] - hz[i,j-1])  {if=j>0, dep=*}
            end
            for i,j
                if i < n-1 and j < m-1
                    hz[i,j] = hz[i,j] - 0.7*(ex[i,j+1] - ex[i,j] + ey[i+1,j] - ey[i,j])
                end
            end
        end
        """,
    ),
    "lu": (
        "{[i,j,k,q,r]: 0<=i<n and 0<=j<i and 0<=k<j and i<=q<n and 0<=r<i}",
        """
        for i
            for j
                a[i,j] = (a[i,j] - sum(k, a[i,k]*a[k,j])) / a[j,j]
            end
            for q
                a[i,q] = a[i,q] - sum(r, a[i,r]*a[r,q])
            end
        end
        """,
    ),
    "seidel-2d": (
        "{[t,i,j]: 0<=t<steps and 1<=i,j<n-1}",
        """a[i,j] = (a[i-1,j-1] + a[i-1,j] + a[i-1,j+1] + a[i,j-1] + a[i,j] + a[i,j+1]
                     + a[i+1,j-1] + a[i+1,j] + a[i+1,j+1]) / 9  {inames=t:i:j}""",
    ),
}
RECIPES: dict[str, list[Step]] = {
    "3mm": [
        lambda k: pf.split_iname(k, "i", 16, outer_tag="g.0", inner_tag="l.1"),
        lambda k: pf.split_iname(k, "j", 16, outer_tag="g.1", inner_tag="l.0"),
        lambda k: pf.split_iname(k, "k", 16),
        lambda k: pf.add_prefetch(k, "a", "i_inner,k_inner", default_tag="l.auto"),
        lambda k: pf.add_prefetch(k, "b", "j_inner,k_inner", default_tag="l.auto"),
        lambda k: pf.prioritize_loops(k, "k_1,j_1"),
    ],
    "fdtd-2d": [
        lambda k: pf.fuse_loops(k, "i,j", "i_1,j_1"),
        lambda k: pf.shift(k, "i_2", 1),
        lambda k: pf.fuse_loops(k, "i", "i_2"),
        lambda k: pf.split_iname(k, "i", 32),
        lambda k: pf.tag_inames(k, "j:vec,j_2:vec"),
    ],
    "lu": [
        lambda k: pf.split_iname(k, "q", 32),
        lambda k: pf.prioritize_loops(k, "r,q_inner"),
        lambda k: pf.tag_inames(k, "q_outer:g.0,q_inner:vec"),
    ],
    "seidel-2d": [
        lambda k: pf.skew(k, "j", "i"),
        lambda k: pf.tile(k, "i,j", 32, separate=False),
        lambda k: pf.skew(k, "j_outer", "i_outer"),
        lambda k: pf.prioritize_loops(k, "j_outer,i_outer"),
        lambda k: pf.tag_inames(k, "i_outer:g.0"),
    ],
}
SHAPES = {
    "one loop body": lambda s: f"t{s + 1}[i,j] = t{s}[i,j] + t{s}[i-1,j]",
    "one array": lambda s: f"a[i,j] = {s + 2}*a[i,j] + a[i-1,j] + b[i,j]",
    "separate nests": lambda s: f"for i,j \n t{s + 1}[i,j] = t{s}[i,j] + t{s}[i-1,j] \n end",
}
ON_MANY: list[Step] = [
    lambda k: pf.split_iname(k, "j", 8),
    lambda k: pf.prioritize_loops(k, "j_outer,i"),
    lambda k: pf.tag_inames(k, "j_outer:g.0,j_inner:vec"),
]


def step_times(domain: str, text: str, steps: list[Step], rounds: int) -> list[float]:
    """The median time of each step. Each round starts anew, so that no analysis is reused."""
    samples = []
    for _ in range(rounds):
        kernel, times = pf.make_kernel(domain, text), []
        for step in steps:
            start = time.perf_counter()
            kernel = step(kernel)
            times.append(time.perf_counter() - start)
        samples.append(times)
    return [statistics.median(times) for times in zip(*samples)]


def rows(options: Options) -> Iterator[Row]:
    for name, (domain, text) in KERNELS.items():
        if not options.wants(name):
            continue
        times = step_times(domain, text, RECIPES[name], options.rounds)
        middle, worst = statistics.median(times), max(times)
        result = f"slowest {1e3 * worst:.0f} ms"
        yield Row(
            f"checked step on {name}",
            f"{1e3 * middle:.0f} ms",
            "",
            result,
            "under 200 ms",
            worst < 0.2,
        )
    for name, statement in SHAPES.items():
        if not options.wants(name):
            continue
        texts = ("\n".join(map(statement, range(count))) for count in (10, 100))
        few, many = (
            sum(step_times("{[i,j]: 1<=i<n and 0<=j<m}", t, ON_MANY, options.rounds)) for t in texts
        )
        yield Row(
            f"3 steps on 100 statements, {name}",
            f"{1e3 * many:.0f} ms",
            f"10 statements: {1e3 * few:.0f} ms",
            f"{many / few:.1f}x",
            "15x at most",
            many <= 15 * few,
        )
