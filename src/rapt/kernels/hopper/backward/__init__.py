"""The Hopper backward kernel: `kernel` launches it, and the other modules are its warps and its last passes."""
