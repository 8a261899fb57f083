"""The CUDA launcher."""
