"""All the problems, by name."""

from benchmarks.loops import assorted, polybench_blas, polybench_solvers, polybench_stencils

POLYBENCH = {
    problem.name: problem
    for module in (polybench_blas, polybench_solvers, polybench_stencils)
    for problem in module.PROBLEMS
}
ASSORTED = {problem.name: problem for problem in assorted.PROBLEMS}
PROBLEMS = POLYBENCH | ASSORTED
