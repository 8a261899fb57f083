"""What each sampling operator means, in float64 and by sorting."""

import numpy as np

from polyfuse.logits import LOGITS, MinP, Sample, Softmax, Temperature, TopK, TopP


def _softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def _nucleus(probs, p):
    order = np.sort(probs)[::-1]
    before = np.concatenate([[0], np.cumsum(order)]) / probs.sum()
    return (before[np.searchsorted(-order, -probs)] < p) | (p == 1)


def exact_row(ops, row, input_type=LOGITS, **parameters):
    """The logits or probabilities that the operators end with, or those that they draw from."""
    row, holds_logits = np.asarray(row, np.float64), input_type is LOGITS
    waiting = np.ones(len(row), bool)
    for op in ops:
        values, kept = {**op.values, **parameters}, None
        if isinstance(op, Temperature):
            greedy = np.where(np.arange(len(row)) == row.argmax(), row, -np.inf)
            row = row / values["temperature"] if values["temperature"] else greedy
        elif isinstance(op, Softmax | Sample):
            row, holds_logits = _softmax(row) if holds_logits else row / row.sum(), False
        elif isinstance(op, TopK):
            kept = row >= np.sort(row)[-min(values["top_k"], len(row))]
            if op.joint_topk_topp:
                waiting, kept = kept, None
        elif isinstance(op, TopP):
            kept = _nucleus(row, values["top_p"]) & waiting
        elif isinstance(op, MinP):
            kept = row >= values["min_p"] * row.max()
        else:
            row = op.exact(row, **values)
        if kept is not None:
            row = np.where(kept, row, -np.inf) if holds_logits else row * kept / row[kept].sum()
    return row


def exact(ops, rows, input_type=LOGITS, **parameters):
    def own(number):
        return {n: v[number] if np.ndim(v) else v for n, v in parameters.items()}

    return np.array([exact_row(ops, row, input_type, **own(n)) for n, row in enumerate(rows)])
