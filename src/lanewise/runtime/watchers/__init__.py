"""What takes launches over or looks on: the simulator, dry runs and timelines."""
