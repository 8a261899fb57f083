"""What each loop problem computes, in NumPy's terms. Each returns the arrays that it changes."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view as windows


def correlation(data, n, **_):
    deviation = np.where(data.std(0) <= 0.1, 1, data.std(0))
    scaled = (data - data.mean(0)) / (np.sqrt(n) * deviation)
    return {
        "corr": np.corrcoef(data.T),
        "data": scaled,
        "mean": data.mean(0),
        "deviation": deviation,
    }


def covariance(data, **_):
    return {"cov": np.cov(data.T), "data": data - data.mean(0), "mean": data.mean(0)}


def gemm(a, b, c, alpha, beta, **_):
    return {"c": alpha * a @ b + beta * c}


def gemver(a, u1, v1, u2, v2, w, x, y, z, alpha, beta, **_):
    a = a + np.outer(u1, v1) + np.outer(u2, v2)
    x = x + beta * a.T @ y + z
    return {"a": a, "x": x, "w": w + alpha * a @ x}


def gesummv(a, b, x, alpha, beta, **_):
    return {"t": a @ x, "y": (alpha * a + beta * b) @ x}


def symm(a, b, c, alpha, beta, **_):
    return {"c": alpha * (np.tril(a) + np.tril(a, -1).T) @ b + beta * c}


def syr2k(a, b, c, alpha, beta, **_):
    return {"c": np.tril(alpha * (a @ b.T + b @ a.T) + beta * c) + np.triu(c, 1)}


def syrk(a, c, alpha, beta, **_):
    return {"c": np.tril(alpha * a @ a.T + beta * c) + np.triu(c, 1)}


def trmm(a, b, alpha, **_):
    return {"b": alpha * (np.tril(a, -1).T @ b + b)}


def mm2(a, b, c, d, alpha, beta, **_):
    return {"t": alpha * a @ b, "d": alpha * a @ b @ c + beta * d}


def mm3(a, b, c, d, **_):
    return {"e": a @ b, "f": c @ d, "g": a @ b @ c @ d}


def atax(a, x, **_):
    return {"t": a @ x, "y": a.T @ a @ x}


def bicg(a, p, r, **_):
    return {"s": a.T @ r, "q": a @ p}


def doitgen(a, c, **_):
    return {"a": a @ c}


def mvt(a, x1, x2, y1, y2, **_):
    return {"x1": x1 + a @ y1, "x2": x2 + a.T @ y2}


def cholesky(a, **_):
    return {"a": np.linalg.cholesky(a) + np.triu(a, 1)}


def durbin(r, n, **_):
    toeplitz = np.r_[1, r][abs(np.subtract.outer(range(n), range(n)))]
    return {"y": np.linalg.solve(toeplitz, -r)}


def gramschmidt(a, r, **_):
    q, upper = np.linalg.qr(a)
    signs = np.sign(np.diag(upper))
    return {"q": q * signs, "r": signs[:, None] * upper + np.tril(r, -1), "a": q * np.diag(upper)}


def lu(a, **_):
    """The input is positive definite, so its factors follow from Cholesky's."""
    root = np.linalg.cholesky(a)
    return {"a": np.tril(root / np.diag(root), -1) + (root * np.diag(root)).T}


def ludcmp(a, b, **_):
    x, factors = np.linalg.solve(a, b), lu(a)["a"]
    return {"a": factors, "x": x, "y": np.triu(factors) @ x}


def trisolv(a, b, **_):
    return {"x": np.linalg.solve(np.tril(a), b)}


def deriche(image, a1, a2, a3, a4, b1, b2, **_):
    def filters(n):
        one, delay = np.eye(n), np.eye(n, k=-1)
        feedback = np.linalg.inv(one - b1 * delay - b2 * delay @ delay)
        return feedback @ (a1 * one + a2 * delay), (feedback @ (a3 * delay + a4 * delay @ delay)).T

    down, up = filters(len(image))
    rows = image @ sum(filters(image.shape[1])).T
    return {"ahead": down @ rows, "back": up @ rows, "result": (down + up) @ rows}


def floyd_warshall(path, n, **_):
    for _ in range(n.bit_length()):
        path = np.minimum(path, (path[:, :, None] + path).min(1))
    return {"path": path}


def nussinov(bases, n, **_):
    score = np.zeros((n, n))
    for length in range(2, n):
        for i, j in zip(range(n), range(length, n)):
            paired = score[i + 1, j - 1] + (bases[i] + bases[j] == 3)
            score[i, j] = max(paired, *(score[i, i:j] + score[i + 1 : j + 1, j]))
    return {"score": score}


def adi(u, v, a, b, d, e, n, steps, **_):
    def sweep(old, side, centre, explicit):
        """Solve a tridiagonal system down each inner column, with ones at both ends."""
        system = centre * np.eye(n) + side * (np.eye(n, k=1) + np.eye(n, k=-1))
        system[[0, -1]] = np.eye(n)[[0, -1]]
        known = (1 + 2 * explicit) * old[:, 1:-1] - explicit * (old[:, :-2] + old[:, 2:])
        known[[0, -1]] = 1
        return np.linalg.solve(system, known)

    for _ in range(steps):
        v[:, 1:-1] = sweep(u, a, b, d)
        u[1:-1] = sweep(v.T, d, e, a).T
    return {"u": u, "v": v}


def fdtd_2d(ex, ey, hz, source, **_):
    for value in source:
        ey[0] = value
        ey[1:] -= 0.5 * np.diff(hz, axis=0)
        ex[:, 1:] -= 0.5 * np.diff(hz, axis=1)
        hz[:-1, :-1] -= 0.7 * (np.diff(ex, axis=1)[:-1] + np.diff(ey, axis=0)[:, :-1])
    return {"ex": ex, "ey": ey, "hz": hz}


def _relaxed(a, b, steps, centre, neighbour):
    inner = (slice(1, -1),) * a.ndim
    for old, new in [(a, b), (b, a)] * steps:
        around = sum(np.roll(old, by, axis) for axis in range(a.ndim) for by in (1, -1))
        new[inner] = (centre * old + neighbour * around)[inner]
    return {"a": a, "b": b}


def heat_3d(a, b, steps, **_):
    return _relaxed(a, b, steps, 0.25, 0.125)


def jacobi_1d(a, b, steps, **_):
    return _relaxed(a, b, steps, 0.33333, 0.33333)


def jacobi_2d(a, b, steps, **_):
    return _relaxed(a, b, steps, 0.2, 0.2)


def seidel_2d(a, n, steps, **_):
    for _, i, j in np.ndindex(steps, n - 2, n - 2):
        a[i + 1, j + 1] = a[i : i + 3, j : j + 3].mean()
    return {"a": a}


def fir_filter(x, w, **_):
    return {"y": np.correlate(x, w)}


def image_filter(x, w, **_):
    return {"y": np.tensordot(windows(x, w.shape), w)}


def edge_detector(x, y, **_):
    sobel, patches = np.outer([1, 2, 1], [-1, 0, 1]), windows(x, (3, 3))
    y[1:-1, 1:-1] = np.hypot(np.tensordot(patches, sobel), np.tensordot(patches, sobel.T))
    return {"y": y}


def convolution_layer(x, w, **_):
    return {"y": np.einsum("bcijrs,ocrs->boij", windows(x, (3, 3), (2, 3)), w).clip(0)}


def pairwise_distances(a, b, **_):
    return {"d": np.linalg.norm(a[:, None] - b, axis=-1)}


def nearest_centre(a, b, **_):
    return {"d": pairwise_distances(a, b)["d"].min(1) ** 2}


def tensor_contraction(a, b, **_):
    return {"y": np.einsum("ipkq,qjpl->ijkl", a, b)}


def row_scan(x, n, **_):
    return {"y": np.cumsum(x / 0.9 ** np.arange(n), 1) * 0.9 ** np.arange(n)}


def summed_area(x, y, **_):
    y[1:, 1:] = x[1:, 1:].cumsum(0).cumsum(1) + y[1:, :1] + y[:1, 1:] - y[0, 0]
    return {"y": y}


def time_warping(cost, a, b, m, n, **_):
    for i, j in np.ndindex(m - 1, n - 1):
        cost[i + 1, j + 1] = abs(a[i + 1] - b[j + 1]) + cost[i : i + 2, j : j + 2].flat[:3].min()
    return {"cost": cost}


def viterbi(best, move, emit, steps, **_):
    for t in range(1, steps):
        best[t] = emit[t] + (best[t - 1, :, None] + move).max(0)
    return {"best": best}


def n_body(x, mass, **_):
    apart = x - x[:, None]
    return {"force": np.einsum("ijd,ij->id", apart, mass * ((apart**2).sum(-1) + 0.001) ** -1.5)}


def of(name):
    return {"2mm": mm2, "3mm": mm3}.get(name) or globals()[name.replace("-", "_")]
