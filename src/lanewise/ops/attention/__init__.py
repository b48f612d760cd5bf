"""Attention: the exact kernels, the masks and schedule that all kernels share, and in `int8` the quantised ones."""
