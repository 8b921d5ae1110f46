"""Running programs on this host's devices, together with the other hosts that they span."""
