"""The loops that a user would mark for OpenMP, or write with Numba's `prange`.

In each nest that is the outermost loop whose iterations are independent once its temporaries are
private. A loop over a single vector is too short to repay the threads. The names are those in
the printed kernel.
"""

PARALLEL_LOOPS = {
    "correlation": "j j_1 r_2 i",
    "covariance": "j r_1 i",
    "gemm": "i",
    "gemver": "i i_1 i_3",
    "gesummv": "i",
    "symm": "j",
    "syr2k": "i",
    "syrk": "i",
    "trmm": "j",
    "2mm": "i i_1",
    "3mm": "i j_1 i_1",
    "atax": "",
    "bicg": "",
    "doitgen": "r",
    "mvt": "i i_1",
    "cholesky": "",
    "durbin": "",
    "gramschmidt": "j",
    "lu": "u",
    "ludcmp": "u",
    "trisolv": "",
    "deriche": "i i_1 i_2 j_3 j_4 i_5",
    "floyd-warshall": "i",  # Step k reads row k, and leaves its values as they are.
    "nussinov": "",
    "adi": "i i_1",
    "fdtd-2d": "i1 i i2",
    "heat-3d": "i i_1",
    "jacobi-1d": "",
    "jacobi-2d": "i i_1",
    "seidel-2d": "",
    "fir-filter": "i",
    "image-filter": "i",
    "edge-detector": "i",
    "convolution-layer": "b",
    "pairwise-distances": "i",
    "nearest-centre": "i",
    "tensor-contraction": "i",
    "row-scan": "i",
    "summed-area": "",
    "time-warping": "",
    "viterbi": "j",
    "n-body": "i",
}
