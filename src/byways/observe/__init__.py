"""Seeing what a cluster does."""
