"""Attention with both MMAs in 8-bit integers."""
