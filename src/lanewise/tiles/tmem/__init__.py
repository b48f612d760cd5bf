"""Blackwell's tensor memory."""
