"""Plans the kernel that runs a whole loop."""
