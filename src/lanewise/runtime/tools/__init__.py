"""Autotuning, timing and export, which are built on launches."""
