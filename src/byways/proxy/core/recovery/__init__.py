"""Copies a client's arrays and rebuilds lost ones, so that a lost slice only delays it."""
