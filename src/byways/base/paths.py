"""Turns a path that a user has typed into one that means the same to every process."""

import os


def absolute(location: object) -> str:
    """Make a local path absolute, since workers have other working and home folders.

    A URL or an empty text stays as it is.
    """
    text = os.fspath(location) if isinstance(location, os.PathLike) else str(location)
    return os.path.abspath(os.path.expanduser(text)) if text and "://" not in text else text
