"""A cluster without sockets or XLA: the real proxy and manager logic, and model workers."""
