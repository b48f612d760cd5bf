"""Operators that work along the last axis, row by row."""
