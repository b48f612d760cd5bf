"""NVIDIA's instruction records, a file for each family."""
