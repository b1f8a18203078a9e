"""Operators whose bits repeat, in place of those whose CUDA kernels make atomic adds."""
