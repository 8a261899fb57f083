"""From a traced graph to fused kernels."""
