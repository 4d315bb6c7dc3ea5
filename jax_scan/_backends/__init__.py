"""What a primitive lowers to: kernels on NVIDIA GPUs and on CPUs, and plain XLA elsewhere."""
