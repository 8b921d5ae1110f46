"""Authenticated, framed, batched messages between Byways processes."""
