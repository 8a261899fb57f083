"""The PyOpenCL launcher."""
