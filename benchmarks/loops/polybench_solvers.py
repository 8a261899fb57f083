"""PolyBench/C 4.2's solvers and its medley, at its LARGE sizes."""

import numpy as np

from benchmarks.loops.problem import Problem, dominant


def _recursive_filter(x: str, across: str, along: str, forward: str, backward: str) -> str:
    """One direction of Deriche's filter: a sweep each way, and their sum."""
    return f"""
        for {across}
            x1 = 0
            y1 = 0
            y2 = 0
            for {along}
                ahead[{forward}] = a1*{x}[{forward}] + a2*x1 + b1*y1 + b2*y2
                x1 = {x}[{forward}]
                y2 = y1
                y1 = ahead[{forward}]
            end
        end
        for {across}
            x1 = 0
            x2 = 0
            y1 = 0
            y2 = 0
            for {along}
                back[{backward}] = a3*x1 + a4*x2 + b1*y1 + b2*y2
                x2 = x1
                x1 = {x}[{backward}]
                y2 = y1
                y1 = back[{backward}]
            end
        end
        for i, j
            result[i,j] = ahead[i,j] + back[i,j]
        end
    """


_DECAY = float(np.exp(-0.25))
_GAIN = (1 - _DECAY) ** 2 / (1 + 0.5 * _DECAY - _DECAY**-2)

PROBLEMS = (
    Problem(
        "cholesky",
        {"n": 2000},
        "a[n,n]",
        "{[i,j,k,l]: 0<=i<n and 0<=j<i and 0<=k<j and 0<=l<i}",
        """
        for i
            for j
                for k
                    a[i,j] = a[i,j] - a[i,k]*a[j,k]
                end
                a[i,j] = a[i,j] / a[j,j]
            end
            for l
                a[i,i] = a[i,i] - a[i,l]*a[i,l]
            end
            a[i,i] = sqrt(a[i,i])
        end
        """,
        shaped={"a": dominant},
    ),
    Problem(
        "durbin",
        {"n": 2000},
        "r[n] y[n]",
        "{[k,i]: 1<=k<n and 0<=i<k}",
        """
        y[0] = -r[0]
        <float64> beta = 1
        <float64> alpha = -r[0]
        for k
            beta = (1 - alpha*alpha)*beta
            alpha = -(r[k] + sum(i, r[k-i-1]*y[i])) / beta
            for i
                <float64> z[i] = y[i] + alpha*y[k-i-1]
            end
            for i
                y[i] = z[i]
            end
            y[k] = alpha
        end
        """,
        shaped={"r": lambda r: r / (2 * len(r))},
    ),
    Problem(
        "gramschmidt",
        {"m": 1000, "n": 1200},
        "a[m,n] r[n,n] q[m,n]",
        "{[k,i,j]: 0<=k<n and 0<=i<m and k<j<n}",
        """
        for k
            r[k,k] = sqrt(sum(i, a[i,k]*a[i,k]))  {dep=*}
            for i
                q[i,k] = a[i,k] / r[k,k]  {dep=*}
            end
            for j
                r[k,j] = 0
                for i
                    r[k,j] = r[k,j] + q[i,k]*a[i,j]  {dep=*}
                end
                for i
                    a[i,j] = a[i,j] - q[i,k]*r[k,j]
                end
            end
        end
        """,
        # With more columns than rows, the last ones are rounding noise.
        compared=lambda x: x[: x.shape[1] * 3 // 4, : x.shape[1] * 3 // 4],
    ),
    Problem(
        "lu",
        {"n": 2000},
        "a[n,n]",
        "{[i,j,k,u,l]: 0<=i<n and 0<=j<i and 0<=k<j and i<=u<n and 0<=l<i}",
        """
        for i
            for j
                for k
                    a[i,j] = a[i,j] - a[i,k]*a[k,j]
                end
                a[i,j] = a[i,j] / a[j,j]
            end
            for u, l
                a[i,u] = a[i,u] - a[i,l]*a[l,u]
            end
        end
        """,
        shaped={"a": dominant},
    ),
    Problem(
        "ludcmp",
        {"n": 2000},
        "a[n,n] b[n] x[n] y[n]",
        "{[i,j,k,u,l,c]: 0<=i<n and 0<=j<i and 0<=k<j and i<=u<n and 0<=l<i and n-i<=c<n}",
        """
        for i
            for j
                <float64> w = a[i,j]
                for k
                    w = w - a[i,k]*a[k,j]
                end
                a[i,j] = w / a[j,j]
            end
            for u
                w = a[i,u]
                for l
                    w = w - a[i,l]*a[l,u]
                end
                a[i,u] = w
            end
        end
        for i
            w = b[i]
            for j
                w = w - a[i,j]*y[j]  {dep=*}
            end
            y[i] = w
        end
        for i
            w = y[n-1-i]
            for c
                w = w - a[n-1-i,c]*x[c]  {dep=*}
            end
            x[n-1-i] = w / a[n-1-i,n-1-i]
        end
        """,
        shaped={"a": dominant},
    ),
    Problem(
        "trisolv",
        {"n": 2000},
        "a[n,n] x[n] b[n]",
        "{[i,j]: 0<=i<n and 0<=j<i}",
        """
        for i
            x[i] = b[i]
            for j
                x[i] = x[i] - a[i,j]*x[j]
            end
            x[i] = x[i] / a[i,i]
        end
        """,
        shaped={"a": dominant},
    ),
    Problem(
        "deriche",
        {"w": 4096, "h": 2160},
        "image[w,h] result[w,h] ahead[w,h] back[w,h]",
        "{[i,j]: 0<=i<w and 0<=j<h}",
        "".join(f"<float64> {name} = 0\n" for name in ("x1", "x2", "y1", "y2"))
        + _recursive_filter("image", "i", "j", "i,j", "i,h-1-j")
        + _recursive_filter("result", "j", "i", "i,j", "w-1-i,j"),
        {
            "a1": _GAIN,
            "a2": -0.75 * _GAIN * _DECAY,
            "a3": 1.25 * _GAIN * _DECAY,
            "a4": -_GAIN * _DECAY**2,
            "b1": 2**-0.25,
            "b2": -(_DECAY**2),
        },
    ),
    Problem(
        "floyd-warshall",
        {"n": 1000},  # LARGE has 2800.
        "path[n,n]",
        "{[k,i,j]: 0<=k,i,j<n}",
        """
        for k, i, j
            path[i,j] = (path[i,j] if path[i,j] < path[i,k] + path[k,j]
                         else path[i,k] + path[k,j])
        end
        """,
    ),
    Problem(
        "nussinov",
        {"n": 1500},  # LARGE has 2500.
        "bases[n] score[n,n]",
        # The rows are filled from the last up, so row n-1-r is the r-th.
        "{[r,j,k]: 0<=r<n and n-r<=j<n and n-r<=k<j}",
        """
        for r, j
            score[n-1-r,j] = max(score[n-1-r,j], score[n-1-r,j-1])
            score[n-1-r,j] = max(score[n-1-r,j], score[n-r,j])
            if n-r < j
                score[n-1-r,j] = max(score[n-1-r,j],
                    score[n-r,j-1] + (1 if bases[n-1-r] + bases[j] == 3 else 0))
            else
                score[n-1-r,j] = max(score[n-1-r,j], score[n-r,j-1])
            end
            for k
                score[n-1-r,j] = max(score[n-1-r,j], score[n-1-r,k] + score[k+1,j])
            end
        end
        """,
        shaped={"bases": lambda x: np.floor(4 * x), "score": np.zeros_like},
    ),
)
