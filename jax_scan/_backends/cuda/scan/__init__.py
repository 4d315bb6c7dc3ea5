"""Plans the kernels of cuda/kernels/scan."""
