"""Triton kernels. Each is imported on first use, since Triton is there only beside a GPU build of torch."""
