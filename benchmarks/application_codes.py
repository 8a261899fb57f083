"""Finite elements, sparse matrices, particles and lattices, as Python loops and as kernels.

Each works in place, in float64. Its arguments take about the given number of bytes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

prange = range
"""It marks the loops that parallel Numba shares out. Nothing else sees the mark."""
POINTS, NEIGHBOURS, BINS, THREADS = 8, 60, 256, 2
EAST, NORTH = np.array([[0, 1, 0, -1, 0, 1, -1, -1, 1], [0, 0, 1, 0, -1, 1, 1, -1, -1]])
WEIGHTS = np.array([4 / 9, *[1 / 9] * 4, *[1 / 36] * 4])
OPPOSITE = np.array([0, 3, 4, 1, 2, 7, 8, 5, 6])


class Code(NamedTuple):
    loops: Callable[..., None]
    domains: str | list[str]
    instructions: str
    arguments: Callable[[np.random.Generator, int], dict[str, Any]]
    in_parallel: Callable[..., None] | None = None
    """For Numba, where `prange` alone would race."""
    with_scipy: Callable[..., Callable[[], None]] | None = None


def spectral_elements(u: Any, D: Any, G: Any, w: Any) -> None:
    for e in prange(len(u)):
        ur, us, ut = np.empty((3, POINTS, POINTS, POINTS))
        for i in range(POINTS):
            for j in range(POINTS):
                for k in range(POINTS):
                    r = s = t = 0.0
                    for m in range(POINTS):
                        r += D[i, m] * u[e, m, j, k]
                        s += D[j, m] * u[e, i, m, k]
                        t += D[k, m] * u[e, i, j, m]
                    g = G[e, :, i, j, k]
                    ur[i, j, k] = g[0] * r + g[1] * s + g[2] * t
                    us[i, j, k] = g[1] * r + g[3] * s + g[4] * t
                    ut[i, j, k] = g[2] * r + g[4] * s + g[5] * t
        for i in range(POINTS):
            for j in range(POINTS):
                for k in range(POINTS):
                    a = 0.0
                    for m in range(POINTS):
                        a += D[m, i] * ur[m, j, k] + D[m, j] * us[i, m, k] + D[m, k] * ut[i, j, m]
                    w[e, i, j, k] = a


def _elements(rng: np.random.Generator, size: int) -> dict[str, Any]:
    count, cube = size // (64 * POINTS**3), (POINTS,) * 3
    shapes = {"u": (count, *cube), "D": cube[:2], "G": (count, 6, *cube), "w": (count, *cube)}
    return {name: rng.random(shape) for name, shape in shapes.items()}


_SPECTRAL_ELEMENTS = Code(
    spectral_elements,
    f"{{[e,i,j,k,m]: 0<=e<n and 0<=i,j,k,m<{POINTS}}}",
    """
    for e
      for i,j,k
        <> r = sum(m, D[i,m] * u[e,m,j,k])
        <> s = sum(m, D[j,m] * u[e,i,m,k])
        <> t = sum(m, D[k,m] * u[e,i,j,m])
        <> ur[i,j,k] = G[e,0,i,j,k]*r + G[e,1,i,j,k]*s + G[e,2,i,j,k]*t
        <> us[i,j,k] = G[e,1,i,j,k]*r + G[e,3,i,j,k]*s + G[e,4,i,j,k]*t
        <> ut[i,j,k] = G[e,2,i,j,k]*r + G[e,4,i,j,k]*s + G[e,5,i,j,k]*t
      end
      for i,j,k
        w[e,i,j,k] = sum(m, D[m,i]*ur[m,j,k] + D[m,j]*us[i,m,k] + D[m,k]*ut[i,j,m])
      end
    end
    """,
    _elements,
)


def conjugate_gradients(ptr: Any, col: Any, val: Any, b: Any, x: Any, steps: int) -> None:
    r, p, q = b.copy(), b.copy(), np.empty_like(b)
    rr = 0.0
    for i in prange(len(b)):
        rr += r[i] * r[i]
    for _ in range(steps):
        pq = new = 0.0
        for i in prange(len(b)):
            total = 0.0
            for j in range(ptr[i], ptr[i + 1]):
                total += val[j] * p[col[j]]
            q[i] = total
            pq += p[i] * total
        alpha = rr / pq
        for i in prange(len(b)):
            x[i] += alpha * p[i]
            r[i] -= alpha * q[i]
            new += r[i] * r[i]
        beta, rr = new / rr, new
        for i in prange(len(b)):
            p[i] = r[i] + beta * p[i]


def _scipy_gradients(ptr: Any, col: Any, val: Any, b: Any, x: Any, steps: int) -> Any:
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import cg

    matrix = csr_array((val, col, ptr))
    return lambda: np.copyto(x, cg(matrix, b, rtol=0, maxiter=steps)[0])


def _poisson(rng: np.random.Generator, size: int) -> dict[str, Any]:
    side = math.isqrt(size // 104)
    rows = np.arange(side * side, dtype=np.int32)
    columns = rows[:, None] + np.array([-side, -1, 0, 1, side], np.int32)
    is_inside = (columns >= 0) & (columns < len(rows))
    ptr = np.concatenate([[0], is_inside.sum(1).cumsum()]).astype(np.int32)
    val = np.broadcast_to([-1, -1, 4.01, -1, -1], columns.shape)[is_inside]
    vectors = {"b": rng.random(len(rows)), "x": np.zeros(len(rows))}
    return {"ptr": ptr, "col": columns[is_inside], "val": val, **vectors, "steps": 10}


_CONJUGATE_GRADIENTS = Code(
    conjugate_gradients,
    "{[t,i,j]: 0<=t<steps and 0<=i<n and ptr[i]<=j<ptr[i+1]}",
    """
    for i
      <> r[i] = b[i]
      <> p[i] = b[i]
    end
    <> rr = sum(i, r[i]*r[i])
    for t
      for i
        <> q[i] = sum(j, val[j] * p[col[j]])
      end
      <> alpha = rr / sum(i, p[i]*q[i])
      for i
        x[i] += alpha * p[i]
        r[i] -= alpha * q[i]
      end
      <> new = sum(i, r[i]*r[i])
      <> beta = new / rr
      rr = new
      for i
        p[i] = r[i] + beta * p[i]
      end
    end
    """,
    _poisson,
    with_scipy=_scipy_gradients,
)


def lennard_jones(x: Any, near: Any, count: Any, f: Any, cutoff: float) -> None:
    for i in prange(len(x)):
        fx = fy = fz = 0.0
        for k in range(count[i]):
            j = near[i, k]
            dx, dy, dz = x[i, 0] - x[j, 0], x[i, 1] - x[j, 1], x[i, 2] - x[j, 2]
            r2 = dx * dx + dy * dy + dz * dz
            if r2 < cutoff:
                s = 1 / r2
                c = 48 * s * s * s * (s * s * s - 0.5) * s
                fx += c * dx
                fy += c * dy
                fz += c * dz
        f[i, 0], f[i, 1], f[i, 2] = fx, fy, fz


def _particles(rng: np.random.Generator, size: int) -> dict[str, Any]:
    n = size // (52 + 4 * NEIGHBOURS)
    order = np.arange(n, dtype=np.int32)[:, None]
    x = np.hstack([order % 7, order // 7 % 7, order // 49]) + 0.2 * rng.random((n, 3))
    near = (order + rng.integers(1, 100, (n, NEIGHBOURS), np.int32)) % n
    count = rng.integers(2 * NEIGHBOURS // 3, NEIGHBOURS + 1, n, np.int32)
    return {"x": x, "near": near, "count": count, "f": np.zeros((n, 3)), "cutoff": 25.0}


_LENNARD_JONES = Code(
    lennard_jones,
    "{[i,k]: 0<=i<n and 0<=k<count[i]}",
    """
    for i
      <float64> fx = 0
      <float64> fy = 0
      <float64> fz = 0
      for k
        <> j = near[i,k]
        <> dx = x[i,0] - x[j,0]
        <> dy = x[i,1] - x[j,1]
        <> dz = x[i,2] - x[j,2]
        <> r2 = dx*dx + dy*dy + dz*dz
        if r2 < cutoff
          <> s = 1 / r2
          <> c = 48*s*s*s * (s*s*s - 0.5) * s
          fx += c*dx
          fy += c*dy
          fz += c*dz
        end
      end
      f[i,0] = fx
      f[i,1] = fy
      f[i,2] = fz
    end
    """,
    _particles,
)


def lattice_boltzmann(f: Any, g: Any, wall: Any) -> None:
    nx, ny = wall.shape
    for i in prange(nx):
        for j in range(ny):
            rho = ux = uy = 0.0
            for q in range(9):
                rho += f[q, i, j]
                ux += EAST[q] * f[q, i, j]
                uy += NORTH[q] * f[q, i, j]
            ux, uy = ux / rho, uy / rho
            for q in range(9):
                cu = 3 * (EAST[q] * ux + NORTH[q] * uy)
                settled = WEIGHTS[q] * rho * (1 + cu + 0.5 * cu * cu - 1.5 * (ux * ux + uy * uy))
                relaxed = f[q, i, j] - 1.2 * (f[q, i, j] - settled)
                value = f[OPPOSITE[q], i, j] if wall[i, j] else relaxed
                g[q, (i + EAST[q]) % nx, (j + NORTH[q]) % ny] = value


def _lattice(rng: np.random.Generator, size: int) -> dict[str, Any]:
    side = math.isqrt(size // 145)
    f, wall = 1 + rng.random((9, side, side)), rng.random((side, side)) < 0.1
    return {"f": f, "g": np.zeros_like(f), "wall": wall}


def _collision(q: int) -> str:
    return f"""
      <> cu{q} = 3 * ({EAST[q]}*ux + {NORTH[q]}*uy)
      <> settled{q} = {WEIGHTS[q]}*rho * (1 + cu{q} + 0.5*cu{q}*cu{q} - 1.5*(ux*ux + uy*uy))
      g[{q}, (i + {EAST[q]}) % nx, (j + {NORTH[q]}) % ny] = \
        f[{OPPOSITE[q]},i,j] if wall[i,j] else f[{q},i,j] - 1.2*(f[{q},i,j] - settled{q})"""


_LATTICE_BOLTZMANN = Code(
    lattice_boltzmann,
    "{[i,j,q]: 0<=i<nx and 0<=j<ny and 0<=q<9}",
    f"""
    for i,j
      <> rho = sum(q, f[q,i,j])
      <> ux = (f[1,i,j] - f[3,i,j] + f[5,i,j] - f[6,i,j] - f[7,i,j] + f[8,i,j]) / rho
      <> uy = (f[2,i,j] - f[4,i,j] + f[5,i,j] + f[6,i,j] - f[7,i,j] - f[8,i,j]) / rho
      {"".join(map(_collision, range(9)))}
    end
    """,
    _lattice,
)


def shallow_water(h: Any, u: Any, v: Any, steps: int) -> None:
    n, m = h.shape
    for _ in range(steps):
        for i in prange(n):
            for j in range(m):
                u[i, j] = 0.0 if i == 0 else u[i, j] - 0.1 * (h[i, j] - h[i - 1, j])
                v[i, j] = v[i, j] - 0.1 * (h[i, j] - h[i, (j - 1) % m])
        for i in prange(n):
            for j in range(m):
                outflow = 0.0 if i == n - 1 else u[i + 1, j]
                h[i, j] -= 0.1 * (outflow - u[i, j] + v[i, (j + 1) % m] - v[i, j])


def _basin(rng: np.random.Generator, size: int) -> dict[str, Any]:
    return {name: rng.random((math.isqrt(size // 24),) * 2) for name in "huv"} | {"steps": 8}


_SHALLOW_WATER = Code(
    shallow_water,
    "{[t,i,j]: 0<=t<steps and 0<=i<n and 0<=j<m}",
    """
    for t
      for i,j
        u[i,j] = 0.0 if i == 0 else u[i,j] - 0.1*(h[i,j] - h[i-1,j])
        v[i,j] = v[i,j] - 0.1*(h[i,j] - h[i,(j-1) % m])
      end
      for i,j
        <> outflow = 0.0 if i == n-1 else u[i+1,j]
        h[i,j] -= 0.1*(outflow - u[i,j] + v[i,(j+1) % m] - v[i,j])
      end
    end
    """,
    _basin,
)


def assembly(cells: Any, K: Any, u: Any, out: Any) -> None:
    for e in range(len(cells)):
        for a in range(4):
            total = 0.0
            for b in range(4):
                total += K[e, a, b] * u[cells[e, b]]
            out[cells[e, a]] += total


def _assembly_into_copies(cells: Any, K: Any, u: Any, out: Any) -> None:
    copies = np.zeros((THREADS, len(out)))
    for part in prange(THREADS):
        for e in range(part * len(cells) // THREADS, (part + 1) * len(cells) // THREADS):
            for a in range(4):
                total = 0.0
                for b in range(4):
                    total += K[e, a, b] * u[cells[e, b]]
                copies[part, cells[e, a]] += total
    for i in prange(len(out)):
        for part in range(THREADS):
            out[i] += copies[part, i]


def _mesh(rng: np.random.Generator, size: int) -> dict[str, Any]:
    side = math.isqrt(size // 160)
    corners = np.arange(side * side, dtype=np.int32).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    cells = corners + np.array([0, 1, side, side + 1], np.int32)
    vectors = {"u": rng.random(side * side), "out": np.zeros(side * side)}
    return {"cells": cells, "K": rng.random((len(cells), 4, 4)), **vectors}


_ASSEMBLY = Code(
    assembly,
    "{[e,a,b]: 0<=e<n and 0<=a,b<4}",
    "out[cells[e,a]] += sum(b, K[e,a,b] * u[cells[e,b]])",
    _mesh,
    _assembly_into_copies,
)


def histogram(x: Any, counts: Any) -> None:
    for i in range(len(x)):
        counts[int(x[i] * BINS)] += 1


def _histogram_into_copies(x: Any, counts: Any) -> None:
    copies = np.zeros((THREADS, BINS), counts.dtype)
    for part in prange(THREADS):
        for i in range(part * len(x) // THREADS, (part + 1) * len(x) // THREADS):
            copies[part, int(x[i] * BINS)] += 1
    for part in range(THREADS):
        for n in range(BINS):
            counts[n] += copies[part, n]


_HISTOGRAM = Code(
    histogram,
    "{[i]: 0<=i<n}",
    f"counts[int64(x[i] * {BINS})] += 1",
    lambda rng, size: {"x": rng.random(size // 8), "counts": np.zeros(BINS, np.int64)},
    _histogram_into_copies,
)


def time_warping(a: Any, b: Any, D: Any) -> None:
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            D[i, j] = abs(a[i - 1] - b[j - 1]) + min(min(D[i - 1, j], D[i - 1, j - 1]), D[i, j - 1])


def _series(rng: np.random.Generator, size: int) -> dict[str, Any]:
    n = math.isqrt(size // 8)
    D = np.full((n + 1, n + 1), 1e9)
    D[0, 0] = 0
    return {"a": rng.random(n), "b": rng.random(n), "D": D}


_TIME_WARPING = Code(
    time_warping,
    "{[i,j]: 1<=i<=n and 1<=j<=m}",
    "D[i,j] = abs(a[i-1] - b[j-1]) + min(min(D[i-1,j], D[i-1,j-1]), D[i,j-1])",
    _series,
)


def tridiagonal(a: Any, b: Any, c: Any, d: Any) -> None:
    n = d.shape[1]
    for s in prange(len(d)):
        for i in range(1, n):
            w = a[s, i] / b[s, i - 1]
            b[s, i] -= w * c[s, i - 1]
            d[s, i] -= w * d[s, i - 1]
        d[s, n - 1] /= b[s, n - 1]
        for i in range(n - 2, -1, -1):
            d[s, i] = (d[s, i] - c[s, i] * d[s, i + 1]) / b[s, i]


def _systems(rng: np.random.Generator, size: int) -> dict[str, Any]:
    a, b, c, d = (rng.random((size // 6400, n)) for n in (200, 200, 199, 200))
    return {"a": a, "b": b + 3, "c": c, "d": d}


_TRIDIAGONAL = Code(
    tridiagonal,
    "{[s,i,k]: 0<=s<m and 1<=i<n and 0<=k<n-1}",
    """
    for s
      for i
        <> w = a[s,i] / b[s,i-1]
        b[s,i] -= w * c[s,i-1]
        d[s,i] -= w * d[s,i-1]
      end
      d[s,n-1] /= b[s,n-1]
      for k
        d[s,n-2-k] = (d[s,n-2-k] - c[s,n-2-k] * d[s,n-1-k]) / b[s,n-2-k]
      end
    end
    """,
    _systems,
)


def recursive_filter(x: Any, y: Any) -> None:
    for s in prange(len(x)):
        for i in range(2, x.shape[1]):
            y[s, i] = 0.2 * (x[s, i] + x[s, i - 1]) - 0.3 * y[s, i - 2] + 0.9 * y[s, i - 1]


_RECURSIVE_FILTER = Code(
    recursive_filter,
    "{[s,i]: 0<=s<m and 2<=i<n}",
    "y[s,i] = 0.2*(x[s,i] + x[s,i-1]) - 0.3*y[s,i-2] + 0.9*y[s,i-1]",
    lambda rng, size: {name: rng.random((size // 48_000, 3000)) for name in "xy"},
)


def running_sum(x: Any, y: Any) -> None:
    for i in range(1, len(x)):
        y[i] = y[i - 1] + x[i]


_RUNNING_SUM = Code(
    running_sum,
    "{[i]: 1<=i<n}",
    "y[i] = y[i-1] + x[i]",
    lambda rng, size: {name: rng.random(size // 16) for name in "xy"},
)

CODES = {
    "spectral elements": _SPECTRAL_ELEMENTS,
    "conjugate gradients": _CONJUGATE_GRADIENTS,
    "Lennard-Jones": _LENNARD_JONES,
    "lattice Boltzmann": _LATTICE_BOLTZMANN,
    "shallow water": _SHALLOW_WATER,
    "assembly": _ASSEMBLY,
    "histogram": _HISTOGRAM,
    "time warping": _TIME_WARPING,
    "tridiagonal solves": _TRIDIAGONAL,
    "recursive filter": _RECURSIVE_FILTER,
    "running sum": _RUNNING_SUM,
}
