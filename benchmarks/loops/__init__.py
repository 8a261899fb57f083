"""Plain loop kernels, and the same loops for the C compilers and Numba."""
