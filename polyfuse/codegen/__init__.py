"""From a kernel to OpenCL source and the launches that run it."""
