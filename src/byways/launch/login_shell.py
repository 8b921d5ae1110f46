"""Writes a command for `ssh`, which hands it to the account's login shell, of whatever kind."""

import re

# Within single quotes, csh still reads `!` and newlines, and fish reads two backslashes as one.
_UNSAFE = re.compile(rb"[^A-Za-z0-9 _./=,:;&|(){}+-]")


def through_sh(script: str) -> str:
    """A command that has `sh` run `script`, and that means the same to sh, csh and fish."""
    data = script.encode(errors="surrogateescape")
    escaped = _UNSAFE.sub(lambda match: b"\\%03o" % ord(match[0]), data).decode()
    return f"""sh -c 'eval "$(printf -- "{escaped}")"'"""
