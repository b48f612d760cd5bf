"""What a kernel calls: maths functions, thread indices, atomics and single instructions."""
