"""Inputs and pipelines. A build takes seconds, so the tests keep to a few kinds of call."""

import numpy as np

from polyfuse.logits import LOGITS, PROBS, MinP, Sample, Softmax, Temperature, TopK, TopP

PIPELINES = {
    "plain": (LOGITS, [Sample()]),
    "min-p": (LOGITS, [Temperature(), Softmax(), MinP(), Sample()]),
    "in sequence": (LOGITS, [Temperature(), TopK(), Softmax(), TopP(), Sample()]),
    "joint": (LOGITS, [Temperature(), TopK(joint_topk_topp=True), Softmax(), TopP(), Sample()]),
    "probabilities": (PROBS, [TopK(), TopP(), Sample()]),
}
NEUTRAL = {"temperature": 1.0, "top_k": 2**40, "top_p": 1.0, "min_p": 0.0}


def per_row(ops, rows, **values):
    """An array for each parameter of the operators. Those that are left out filter nothing."""
    names = {parameter.name for op in ops for parameter in op.arguments.values()} & NEUTRAL.keys()
    return {name: np.full(rows, values.get(name, NEUTRAL[name])) for name in sorted(names)}


def random_rows(input_type, shape, seed=0, spread=2.0):
    logits = spread * np.random.default_rng(seed).standard_normal(shape)
    weights = np.exp(logits)
    return np.float32(logits if input_type is LOGITS else weights / weights.sum(-1, keepdims=True))


def misfit(ids, probs):
    """Pearson's statistic as a normal deviate (Wilson and Hilferty). Rare tokens share a bin."""
    assert ids.min() >= 0 and ids.max() < len(probs)
    counts, expected = np.bincount(ids, minlength=len(probs)), len(ids) * probs
    assert not counts[probs == 0].any(), "a filtered token was drawn"
    order = np.argsort(-expected)[: np.count_nonzero(probs)]
    bins = np.cumsum(expected[order][::-1])[::-1] // 20
    counts, expected = (np.bincount(bins.astype(int), a[order]) for a in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    freedom = len(counts) - 1
    if not freedom:
        return 0.0
    statistic, variance = ((counts - expected) ** 2 / expected).sum(), 2 / (9 * freedom)
    return (np.cbrt(statistic / freedom) - 1 + variance) / np.sqrt(variance)


WORST_MISFIT = 4.0
"""A right sampler exceeds this once in 30,000 tests."""
