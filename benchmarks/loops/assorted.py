"""Kernels of other kinds than PolyBench has."""

import numpy as np

from benchmarks.loops.problem import Problem

PROBLEMS = (
    Problem(
        "fir-filter",
        {"n": 2_000_000, "taps": 63},
        "y[n] x[n+taps-1] w[taps]",
        "{[i,k]: 0<=i<n and 0<=k<taps}",
        "y[i] = sum(k, w[k]*x[i+k])",
    ),
    Problem(
        "image-filter",
        {"m": 2000, "n": 2100},
        "y[m,n] x[m+4,n+4] w[5,5]",
        "{[i,j,r,s]: 0<=i<m and 0<=j<n and 0<=r,s<5}",
        "y[i,j] = sum((r,s), w[r,s]*x[i+r,j+s])",
    ),
    Problem(
        "edge-detector",
        {"m": 2000, "n": 2100},
        "y[m,n] x[m,n]",
        "{[i,j]: 1<=i<m-1 and 1<=j<n-1}",
        """
        for i, j
            <> gx = x[i-1,j+1] + 2*x[i,j+1] + x[i+1,j+1] - x[i-1,j-1] - 2*x[i,j-1] - x[i+1,j-1]
            <> gy = x[i+1,j-1] + 2*x[i+1,j] + x[i+1,j+1] - x[i-1,j-1] - 2*x[i-1,j] - x[i-1,j+1]
            y[i,j] = sqrt(gx*gx + gy*gy)
        end
        """,
    ),
    Problem(
        "convolution-layer",
        {"batch": 4, "outs": 64, "ins": 48, "n": 56},
        "y[batch,outs,n,n] x[batch,ins,n+2,n+2] w[outs,ins,3,3]",
        "{[b,o,i,j,c,r,s]: 0<=b<batch and 0<=o<outs and 0<=i,j<n and 0<=c<ins and 0<=r,s<3}",
        "y[b,o,i,j] = max(sum((c,r,s), w[o,c,r,s]*x[b,c,i+r,j+s]), 0)",
    ),
    Problem(
        "pairwise-distances",
        {"m": 1500, "n": 1700, "p": 100},
        "d[m,n] a[m,p] b[n,p]",
        "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}",
        "d[i,j] = sqrt(sum(k, (a[i,k] - b[j,k])**2))",
    ),
    Problem(
        "nearest-centre",
        {"m": 50_000, "n": 60, "p": 24},
        "d[m] a[m,p] b[n,p]",
        "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}",
        "d[i] = min(j, sum(k, (a[i,k] - b[j,k])**2))",
    ),
    Problem(
        "tensor-contraction",
        {"n": 30},
        "y[n,n,n,n] a[n,n,n,n] b[n,n,n,n]",
        "{[i,j,k,l,p,q]: 0<=i,j,k,l,p,q<n}",
        "y[i,j,k,l] = sum((p,q), a[i,p,k,q]*b[q,j,p,l])",
    ),
    Problem(
        "row-scan",
        {"m": 2000, "n": 2100},
        "y[m,n] x[m,n]",
        "{[i,j]: 0<=i<m and 0<=j<n}",
        """
        for i
            <float64> level = 0
            for j
                level = 0.9*level + x[i,j]
                y[i,j] = level
            end
        end
        """,
    ),
    Problem(
        "summed-area",
        {"m": 2000, "n": 2100},
        "y[m,n] x[m,n]",
        "{[i,j]: 1<=i<m and 1<=j<n}",
        "y[i,j] = x[i,j] + y[i-1,j] + y[i,j-1] - y[i-1,j-1]",
    ),
    Problem(
        "time-warping",
        {"m": 3000, "n": 3100},
        "cost[m,n] a[m] b[n]",
        "{[i,j]: 1<=i<m and 1<=j<n}",
        "cost[i,j] = abs(a[i] - b[j]) + min(min(cost[i-1,j], cost[i,j-1]), cost[i-1,j-1])",
    ),
    Problem(
        "viterbi",
        {"steps": 1000, "n": 250},
        "best[steps,n] move[n,n] emit[steps,n]",
        "{[t,j,k]: 1<=t<steps and 0<=j,k<n}",
        "best[t,j] = emit[t,j] + max(k, best[t-1,k] + move[k,j])",
        shaped={"move": np.log, "emit": np.log},
    ),
    Problem(
        "n-body",
        {"n": 5000},
        "force[n,3] x[n,3] mass[n]",
        "{[i,j]: 0<=i,j<n}",
        """
        for i
            <float64> fx = 0
            <float64> fy = 0
            <float64> fz = 0
            for j
                <> dx = x[j,0] - x[i,0]
                <> dy = x[j,1] - x[i,1]
                <> dz = x[j,2] - x[i,2]
                <> r2 = dx*dx + dy*dy + dz*dz + 0.001
                <> pull = mass[j] / (r2*sqrt(r2))
                fx = fx + pull*dx
                fy = fy + pull*dy
                fz = fz + pull*dz
            end
            force[i,0] = fx
            force[i,1] = fy
            force[i,2] = fz
        end
        """,
    ),
)
