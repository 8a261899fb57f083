"""PolyBench/C 4.2's products and data mining, at its LARGE sizes."""

from benchmarks.loops.problem import Problem

_SCALARS = {"alpha": 1.5, "beta": 1.2}

PROBLEMS = (
    Problem(
        "correlation",
        {"m": 1200, "n": 1400},
        "data[n,m] corr[m,m] mean[m] deviation[m]",
        "{[i,j,k,r]: 0<=j<m and 0<=r<n and 0<=i<m and i<k<m}",
        """
        for j
            mean[j] = sum(r, data[r,j]) / n  {dep=*}
        end
        for j
            deviation[j] = sqrt(sum(r, (data[r,j] - mean[j])*(data[r,j] - mean[j])) / n)  {dep=*}
            deviation[j] = 1 if deviation[j] <= 0.1 else deviation[j]
        end
        for r, j
            data[r,j] = (data[r,j] - mean[j]) / (sqrt(float64(n)) * deviation[j])
        end
        for i
            corr[i,i] = 1
            for k
                corr[i,k] = 0
                for r
                    corr[i,k] = corr[i,k] + data[r,i]*data[r,k]
                end
                corr[k,i] = corr[i,k]
            end
        end
        """,
    ),
    Problem(
        "covariance",
        {"m": 1200, "n": 1400},
        "data[n,m] cov[m,m] mean[m]",
        "{[i,j,k,r]: 0<=j<m and 0<=r<n and 0<=i<m and i<=k<m}",
        """
        for j
            mean[j] = sum(r, data[r,j]) / n  {dep=*}
        end
        for r, j
            data[r,j] = data[r,j] - mean[j]
        end
        for i, k
            cov[i,k] = 0
            for r
                cov[i,k] = cov[i,k] + data[r,i]*data[r,k]
            end
            cov[i,k] = cov[i,k] / (n - 1)
            cov[k,i] = cov[i,k]
        end
        """,
    ),
    Problem(
        "gemm",
        {"m": 1000, "n": 1100, "p": 1200},
        "c[m,n] a[m,p] b[p,n]",
        "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}",
        """
        for i
            for j
                c[i,j] = c[i,j]*beta
            end
            for k, j
                c[i,j] = c[i,j] + alpha*a[i,k]*b[k,j]
            end
        end
        """,
        _SCALARS,
    ),
    Problem(
        "gemver",
        {"n": 2000},
        "a[n,n] u1[n] v1[n] u2[n] v2[n] w[n] x[n] y[n] z[n]",
        "{[i,j]: 0<=i,j<n}",
        """
        for i, j
            a[i,j] = a[i,j] + u1[i]*v1[j] + u2[i]*v2[j]
        end
        for i, j
            x[i] = x[i] + beta*a[j,i]*y[j]
        end
        for i
            x[i] = x[i] + z[i]
        end
        for i, j
            w[i] = w[i] + alpha*a[i,j]*x[j]
        end
        """,
        _SCALARS,
    ),
    Problem(
        "gesummv",
        {"n": 1300},
        "a[n,n] b[n,n] x[n] y[n] t[n]",
        "{[i,j]: 0<=i,j<n}",
        """
        for i
            t[i] = 0
            y[i] = 0
            for j
                t[i] = t[i] + a[i,j]*x[j]
                y[i] = y[i] + b[i,j]*x[j]
            end
            y[i] = alpha*t[i] + beta*y[i]
        end
        """,
        _SCALARS,
    ),
    Problem(
        "symm",
        {"m": 1000, "n": 1200},
        "c[m,n] a[m,m] b[m,n]",
        "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<i}",
        """
        for i, j
            <float64> below = 0
            for k
                c[k,j] = c[k,j] + alpha*b[i,j]*a[i,k]
                below = below + b[k,j]*a[i,k]
            end
            c[i,j] = beta*c[i,j] + alpha*b[i,j]*a[i,i] + alpha*below
        end
        """,
        _SCALARS,
    ),
    Problem(
        "syr2k",
        {"m": 1000, "n": 1200},
        "c[n,n] a[n,m] b[n,m]",
        "{[i,j,k]: 0<=i<n and 0<=j<=i and 0<=k<m}",
        """
        for i
            for j
                c[i,j] = c[i,j]*beta
            end
            for k, j
                c[i,j] = c[i,j] + a[j,k]*alpha*b[i,k] + b[j,k]*alpha*a[i,k]
            end
        end
        """,
        _SCALARS,
    ),
    Problem(
        "syrk",
        {"m": 1000, "n": 1200},
        "c[n,n] a[n,m]",
        "{[i,j,k]: 0<=i<n and 0<=j<=i and 0<=k<m}",
        """
        for i
            for j
                c[i,j] = c[i,j]*beta
            end
            for k, j
                c[i,j] = c[i,j] + alpha*a[i,k]*a[j,k]
            end
        end
        """,
        _SCALARS,
    ),
    Problem(
        "trmm",
        {"m": 1000, "n": 1200},
        "a[m,m] b[m,n]",
        "{[i,j,k]: 0<=i<m and 0<=j<n and i<k<m}",
        """
        for i, j
            for k
                b[i,j] = b[i,j] + a[k,i]*b[k,j]
            end
            b[i,j] = alpha*b[i,j]
        end
        """,
        {"alpha": 1.5},
    ),
    Problem(
        "2mm",
        {"m": 800, "n": 900, "p": 1100, "q": 1200},
        "t[m,n] a[m,p] b[p,n] c[n,q] d[m,q]",
        "{[i,j,k,l]: 0<=i<m and 0<=j<n and 0<=k<p and 0<=l<q}",
        """
        for i, j
            t[i,j] = 0
            for k
                t[i,j] = t[i,j] + alpha*a[i,k]*b[k,j]
            end
        end
        for i, l
            d[i,l] = d[i,l]*beta
            for j
                d[i,l] = d[i,l] + t[i,j]*c[j,l]
            end
        end
        """,
        _SCALARS,
    ),
    Problem(
        "3mm",
        {"m": 800, "n": 900, "p": 1000, "q": 1100, "s": 1200},
        "a[m,p] b[p,n] c[n,s] d[s,q] e[m,n] f[n,q] g[m,q]",
        "{[i,j,k,l,r]: 0<=i<m and 0<=j<n and 0<=k<p and 0<=l<q and 0<=r<s}",
        """
        for i, j
            e[i,j] = sum(k, a[i,k]*b[k,j])
        end
        for j, l
            f[j,l] = sum(r, c[j,r]*d[r,l])
        end
        for i, l
            g[i,l] = sum(j, e[i,j]*f[j,l])
        end
        """,
    ),
    Problem(
        "atax",
        {"m": 1900, "n": 2100},
        "a[m,n] x[n] y[n] t[m]",
        "{[i,j]: 0<=i<m and 0<=j<n}",
        """
        for j
            y[j] = 0
        end
        for i
            t[i] = 0
            for j
                t[i] = t[i] + a[i,j]*x[j]
            end
            for j
                y[j] = y[j] + a[i,j]*t[i]
            end
        end
        """,
    ),
    Problem(
        "bicg",
        {"m": 1900, "n": 2100},
        "a[n,m] s[m] q[n] p[m] r[n]",
        "{[i,j]: 0<=i<n and 0<=j<m}",
        """
        for j
            s[j] = 0
        end
        for i
            q[i] = 0
            for j
                s[j] = s[j] + r[i]*a[i,j]
                q[i] = q[i] + a[i,j]*p[j]
            end
        end
        """,
    ),
    Problem(
        "doitgen",
        {"nq": 140, "nr": 150, "n": 160},
        "a[nr,nq,n] c[n,n]",
        "{[r,q,p,s]: 0<=r<nr and 0<=q<nq and 0<=p,s<n}",
        """
        for r, q
            for p
                <float64> row[p] = 0
                for s
                    row[p] = row[p] + a[r,q,s]*c[s,p]  {dep=*}
                end
            end
            for p
                a[r,q,p] = row[p]
            end
        end
        """,
    ),
    Problem(
        "mvt",
        {"n": 2000},
        "a[n,n] x1[n] x2[n] y1[n] y2[n]",
        "{[i,j]: 0<=i,j<n}",
        """
        for i, j
            x1[i] = x1[i] + a[i,j]*y1[j]
        end
        for i, j
            x2[i] = x2[i] + a[j,i]*y2[j]
        end
        """,
    ),
)
