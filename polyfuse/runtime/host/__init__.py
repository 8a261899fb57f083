"""The host launcher: OpenCL C without work-items, built by clang and called directly."""
