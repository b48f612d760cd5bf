"""Machine code for a traced kernel, and its cache on disk."""
