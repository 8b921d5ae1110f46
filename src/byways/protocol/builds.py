"""Messages on bulk links about builds: executables that a worker compiled on its own devices.

A key identifies the program, and every property of a worker that the executable depends on.
"""

from typing import Annotated

import msgspec

from byways.protocol.messages import Message

Key = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
"""The hex hash that identifies an executable which a worker has compiled. The pattern is strict
because the key becomes a file name."""


class SeekBuild(Message):
    """Asks the proxy for an executable that another worker may have compiled.

    The answer comes once the executable exists, or no other worker is compiling it.
    """

    ticket: int
    key: Key
    volunteer: bool
    """Whether the worker could start compiling at once, if no other worker is doing so."""


class ShareBuild(Message):
    """Gives the proxy an executable that this worker has compiled, for other workers to reuse.

    The payload is the executable, or empty if there is none. The proxy answers once it is stored.
    """

    ticket: int
    key: Key
    name: str


class BuildAnswer(Message):
    """Answers `SeekBuild` or `ShareBuild`. The payload is the executable, if one was found."""

    ticket: int
