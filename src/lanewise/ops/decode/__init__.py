"""The operators of token-by-token decoding."""
