"""Several kernels as one call, with layouts chosen per device.

Work is done as early as it can be, and kept:

| Once per              | What                                       | Where               |
|-----------------------|--------------------------------------------|---------------------|
| program               | which call reads and writes which array    | `flow.py`           |
| dtypes and devices    | layouts, rewritten kernels, and transfers  | `specialization.py` |
| shapes and strides    | sizes, launches, and shared buffers        | `planning.py`       |
| call                  | allocating and enqueueing                  | `execution.py`      |
"""
