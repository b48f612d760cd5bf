"""`lw.Accumulator` and `lw.mma`, with a backend for each MMA instruction."""
