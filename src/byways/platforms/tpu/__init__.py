"""TPU workers, with libtpu."""
