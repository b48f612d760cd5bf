"""Attention: what any kernel needs of masks and schedules, and in `int8` the quantised kernels."""
