"""Examples that an installed Byways can run, with its `examples` extra."""
