"""NVIDIA GPU workers. A GPU's error or a peer's death ends a run here, and not the process.

docs/gpu.md lists the behaviour of XLA that makes each part necessary.
"""
