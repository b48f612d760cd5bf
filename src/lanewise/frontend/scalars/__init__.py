"""Run-time numbers and vectors: their types, arithmetic, conversions and text."""
