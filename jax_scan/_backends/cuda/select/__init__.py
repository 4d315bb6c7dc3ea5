"""Plans the kernels of cuda/kernels/select."""
