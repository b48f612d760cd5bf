"""A few rows times a weight matrix, whose bytes are the whole cost."""
