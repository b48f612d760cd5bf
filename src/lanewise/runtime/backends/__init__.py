"""The GPUs, through CUDA's driver or HIP."""
