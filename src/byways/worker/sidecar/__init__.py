"""Colocated Python: the user's functions run in a process of their own, beside the worker.

`calls.py` and `child.py` run in the worker. `boot.py`, `guest.py` and `platforms/colocated.py` run
in the sidecar, and `parcels.py` in both. The sidecar's interpreter need not have Byways installed,
so those four import nothing but one another, the standard library, NumPy and JAX.
"""
