"""The sampling kernels, as CUDA."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import polyfuse as pf
from polyfuse.ir.expressions import linear_form
from polyfuse.ir.references import references
from polyfuse.logits import LogitsPipe, MinP, Sample, Softmax, Temperature, TopK, TopP
from polyfuse.target import NAMED_TARGETS

LOGITS = np.random.default_rng(0).standard_normal((6, 700), dtype=np.float32)


def test_a_fused_pipeline_draws_all_the_tokens_that_it_keeps_and_no_others(cupy):
    pipe = LogitsPipe([Temperature(), Softmax(), TopK(), TopP(), Sample()], device="cuda")
    logits = np.tile(LOGITS[0], (24, 1))
    # The top five have 30%, 30%, 25%, 10% and 5% at this temperature.
    logits[:, [3, 699, 260, 41, 512]] = 10 + 2 * np.log([30, 30, 25, 10, 5])
    ids = pipe(cupy.asarray(logits), temperature=2.0, top_k=5, top_p=0.8, seed=1)
    assert set(ids.get().tolist()) == {3, 699, 260}


def test_filtered_probabilities_of_a_tensor(torch):
    pipe, halves = LogitsPipe([Softmax(), MinP()]), LOGITS.astype(np.float16)
    least = np.linspace(0, 1, len(LOGITS), dtype=np.float32)
    found = pipe(torch.tensor(halves, device="cuda"), min_p=torch.tensor(least, device="cuda"))
    weights = np.exp(halves.astype(float) - halves.max(1, keepdims=True))
    weights *= weights >= least[:, None]
    assert_allclose(found.cpu().numpy(), weights / weights.sum(1, keepdims=True), rtol=1e-5)

    halves[4, 9] = np.nan
    with pytest.raises(pf.ArgumentError, match="[Rr]ow 4"):
        pipe(torch.tensor(halves, device="cuda"), min_p=0.5)


def test_neighbouring_threads_read_neighbouring_logits():
    pipe = LogitsPipe([Softmax(), TopP(), Sample()])
    (kernel,) = pipe.kernels(LOGITS, NAMED_TARGETS["cuda"], top_p=0.9, seed=1)
    nest = kernel.nest
    steps = [
        (linear_form(use.index[-1]) or {}).get(iname)
        for statement in nest.statements
        for use in references(nest, statement)
        if use.index
        for iname in use.statement.loops
        if use.array == "x" and nest.tags[iname] == "l.0"
    ]
    assert len(steps) > 2 and set(steps) == {1}
