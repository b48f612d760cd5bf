"""Other libraries' arrays and streams, and tensor maps."""
