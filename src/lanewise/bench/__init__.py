"""The benchmarks behind `lanewise bench`."""
