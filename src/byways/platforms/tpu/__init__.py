"""The platform for TPU workers, which use libtpu."""
