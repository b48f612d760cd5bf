"""The gradients of exact attention."""
