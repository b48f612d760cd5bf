"""Tiles: their loads and stores, reductions, reshapes and layout conversions."""
