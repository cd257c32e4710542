"""The portable backward kernels. The passes `rows`, `padding` and `sinks` serve the Hopper backward too."""
