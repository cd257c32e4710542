"""The Hopper forward kernel: `kernel` launches it, and the other modules are its warps."""
