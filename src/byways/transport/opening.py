"""How each connection of a resumable stream begins, and when to redial. No sockets or clocks.

After both ends prove the secret, the dialer names its stream and how many bytes it has received.
The listener answers with its own count, or says that it has no such stream.
"""

import secrets
import struct
from typing import NamedTuple

from byways.base.errors import LinkError
from byways.transport.handshake import Steps
from byways.transport.retry import Backoff
from byways.transport.secret import HandshakeError, prove
from byways.transport.stream import EndedError

_HELLO = struct.Struct("<16sQQ?")
_ANSWER = struct.Struct("<?Q")
UNKNOWN = _ANSWER.pack(False, 0)
_LAST_CHANCE_SECONDS = 1.0


class Hello(NamedTuple):
    """What the dialing end says first on each connection of a resumable stream."""

    stream: bytes
    attempt: int
    """The number of this connection. An older one that the dialer gave up may still arrive."""
    received: int
    opened: bool
    """Whether the listener has answered on an earlier connection of this stream. If so, a listener
    that does not know the stream must refuse it, and not start a new one."""


def hear_hello(secret: bytes) -> Steps[Hello]:
    yield from prove(secret, dialing=False)
    return Hello(*_HELLO.unpack((yield b"", _HELLO.size)))


def answer(received: int) -> bytes:
    return _ANSWER.pack(True, received)


def broke(error: OSError) -> bool:
    """Whether a connection was made and then broke, as opposed to refused or never answered."""
    refusals = ConnectionRefusedError | HandshakeError | EndedError
    return isinstance(error, ConnectionError) and not isinstance(error, refusals)


def patience_after(error: BaseException | None, seconds: float) -> float:
    """How long to wait for a new connection after `error` broke the last one.

    That is `seconds`, but at most a second after a timeout, since the kernel has waited already.
    """
    return min(seconds, _LAST_CHANCE_SECONDS) if isinstance(error, TimeoutError) else seconds


class Dialer:
    """The dialing end's handshake and retry policy, for all the connections of one stream."""

    def __init__(self, secret: bytes) -> None:
        self._secret, self._stream = secret, secrets.token_bytes(16)
        self._attempts, self._opened = 0, False

    def say_hello(self, received: int) -> Steps[int]:
        """The dialer's handshake. Returns how many bytes the listener has received."""
        self._attempts += 1
        hello = _HELLO.pack(self._stream, self._attempts, received, self._opened)
        yield from prove(self._secret, dialing=True)
        known, position = _ANSWER.unpack((yield hello, _ANSWER.size))
        if not known:
            raise EndedError("it has ended the link, or another process has its port")
        self._opened = True
        return int(position)

    def backoff(self, seconds: float, timeout: float) -> Backoff:
        """The `Backoff` for dialing for up to `seconds` in all.

        Once the stream has opened, each attempt gets at most half of the link's `timeout`.
        """
        return Backoff(seconds, min(seconds, timeout) / 2 if self._opened else seconds)

    def pause_after(self, backoff: Backoff, error: OSError, elapsed: float) -> float:
        """Seconds to pause after a failed attempt. Raises if another attempt is pointless."""
        if isinstance(error, ConnectionRefusedError) and self._opened:
            raise LinkError("it closed its connection, and its port refuses a new one") from None
        # Before the stream has opened there is nothing to lose, so do not wait for the network.
        unanswered = not isinstance(error, ConnectionError)
        if not (broke(error) or (self._opened and unanswered)):
            raise error
        pause = backoff.pause_after(elapsed)
        if backoff.spent:
            raise error
        return pause
