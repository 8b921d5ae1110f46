"""A model of the Llama family, in plain JAX. `__main__.py` says how to run it."""
