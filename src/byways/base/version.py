"""The version of this Byways release."""

__version__ = "0.3.0"
