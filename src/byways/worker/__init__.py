"""The worker: it owns one host's devices and buffers, and runs what its proxy orders."""
