"""The CUDA back end: plans a call, compiles its kernels, and emits the custom call."""
