"""What all clients on a worker share: compiled programs, callbacks, launch order and timings."""
