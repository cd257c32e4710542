"""GPU kernels, each beside its launcher. Private. Kernels never select, allocate or query hardware."""
