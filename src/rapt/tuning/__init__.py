"""Work done ahead of time: compiling kernels and searching their tiles. Private."""
