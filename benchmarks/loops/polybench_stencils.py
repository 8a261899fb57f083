"""PolyBench/C 4.2's stencils, on its LARGE grids. Fewer steps keep the peers affordable."""

from benchmarks.loops.problem import Problem


def _heat(old: str, new: str) -> str:
    here = f"{old}[i,j,k]"
    return f"""
        for i, j, k
            {new}[i,j,k] = (0.125*({old}[i+1,j,k] - 2*{here} + {old}[i-1,j,k])
                + 0.125*({old}[i,j+1,k] - 2*{here} + {old}[i,j-1,k])
                + 0.125*({old}[i,j,k+1] - 2*{here} + {old}[i,j,k-1]) + {here})  {{dep=*}}
        end
    """


PROBLEMS = (
    Problem(
        "adi",
        {"steps": 50, "n": 1000},
        "u[n,n] v[n,n] p[n,n] q[n,n]",
        "{[t,i,j]: 0<=t<steps and 1<=i,j<n-1}",
        """
        for t
            for i
                v[0,i] = 1
                p[i,0] = 0
                q[i,0] = v[0,i]
                for j
                    p[i,j] = -a / (a*p[i,j-1] + b)
                    q[i,j] = ((-d*u[j,i-1] + (1 + 2*d)*u[j,i] - d*u[j,i+1] - a*q[i,j-1])
                              / (a*p[i,j-1] + b))
                end
                v[n-1,i] = 1
                for j
                    v[n-1-j,i] = p[i,n-1-j]*v[n-j,i] + q[i,n-1-j]
                end
            end
            for i
                u[i,0] = 1
                p[i,0] = 0
                q[i,0] = u[i,0]
                for j
                    p[i,j] = -d / (d*p[i,j-1] + e)
                    q[i,j] = ((-a*v[i-1,j] + (1 + 2*a)*v[i,j] - a*v[i+1,j] - d*q[i,j-1])
                              / (d*p[i,j-1] + e))
                end
                u[i,n-1] = 1
                for j
                    u[i,n-1-j] = p[i,n-1-j]*u[i,n-j] + q[i,n-1-j]
                end
            end
        end
        """,
        {"a": -2000.0, "b": 4001.0, "d": -1000.0, "e": 2001.0},
    ),
    Problem(
        "fdtd-2d",
        {"steps": 100, "m": 1000, "n": 1200},
        "ex[m,n] ey[m,n] hz[m,n] source[steps]",
        "{[t,i,j,i1,j1,i2,j2]: 0<=t<steps and 0<=i<m and 0<=j<n"
        " and 1<=i1<m and 1<=j1<n and 0<=i2<m-1 and 0<=j2<n-1}",
        """
        for t
            for j
                ey[0,j] = source[t]
            end
            for i1, j
                ey[i1,j] = ey[i1,j] - 0.5*(hz[i1,j] - hz[i1-1,j])  {dep=*}
            end
            for i, j1
                ex[i,j1] = ex[i,j1] - 0.5*(hz[i,j1] - hz[i,j1-1])  {dep=*}
            end
            for i2, j2
                hz[i2,j2] = hz[i2,j2] - 0.7*(ex[i2,j2+1] - ex[i2,j2] + ey[i2+1,j2] - ey[i2,j2])
            end
        end
        """,
    ),
    Problem(
        "heat-3d",
        {"steps": 100, "n": 120},
        "a[n,n,n] b[n,n,n]",
        "{[t,i,j,k]: 0<=t<steps and 1<=i,j,k<n-1}",
        f"for t {_heat('a', 'b')} {_heat('b', 'a')} end",
    ),
    Problem(
        "jacobi-1d",
        {"steps": 500, "n": 2000},
        "a[n] b[n]",
        "{[t,i]: 0<=t<steps and 1<=i<n-1}",
        """
        for t
            for i
                b[i] = 0.33333*(a[i-1] + a[i] + a[i+1])  {dep=*}
            end
            for i
                a[i] = 0.33333*(b[i-1] + b[i] + b[i+1])
            end
        end
        """,
    ),
    Problem(
        "jacobi-2d",
        {"steps": 100, "n": 1300},
        "a[n,n] b[n,n]",
        "{[t,i,j]: 0<=t<steps and 1<=i,j<n-1}",
        """
        for t
            for i, j
                b[i,j] = 0.2*(a[i,j] + a[i,j-1] + a[i,j+1] + a[i+1,j] + a[i-1,j])  {dep=*}
            end
            for i, j
                a[i,j] = 0.2*(b[i,j] + b[i,j-1] + b[i,j+1] + b[i+1,j] + b[i-1,j])
            end
        end
        """,
    ),
    Problem(
        "seidel-2d",
        {"steps": 20, "n": 2000},
        "a[n,n]",
        "{[t,i,j]: 0<=t<steps and 1<=i,j<n-1}",
        """
        for t, i, j
            a[i,j] = (a[i-1,j-1] + a[i-1,j] + a[i-1,j+1] + a[i,j-1] + a[i,j] + a[i,j+1]
                      + a[i+1,j-1] + a[i+1,j] + a[i+1,j+1]) / 9
        end
        """,
    ),
)
