"""Linear layers, the quantisation of their operands, and the norm that feeds them."""
