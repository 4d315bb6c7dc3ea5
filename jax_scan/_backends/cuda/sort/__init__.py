"""Plans the kernels of cuda/kernels/sort."""
