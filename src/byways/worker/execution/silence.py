"""Detects an unreachable peer during collectives whose own connections have no timeout."""

import errno
import itertools
import socket
import time
from collections.abc import Callable, Collection

from byways.base.address import Address

_PERIOD = 1.0
_UNREACHABLE = (errno.EHOSTUNREACH, errno.ENETUNREACH)


def find_silent(
    own: Address, members: Collection[Address], timeout: float, matters: Callable[[], bool]
) -> Address | None:
    """Returns a gang member that has been unreachable for `timeout` seconds, if one is found.

    This probes one member's port each second, and returns None once `matters()` is false. Each host
    starts with the member after itself, so that the first probes find a gang that is split in two.
    """
    peers = sorted(set(members) - {own}, key=lambda peer: (peer < own, peer))
    for peer in itertools.cycle(peers):
        deadline, answered = time.monotonic() + timeout, False
        while not answered:
            began = time.monotonic()
            if not matters():
                return None
            if began >= deadline:
                return peer
            answered = _answers(peer)
            time.sleep(max(began + _PERIOD - time.monotonic(), 0))
    return None


def _answers(peer: Address) -> bool:
    """Whether the network reaches `peer`. Only a timeout or a missing route counts as no.

    A refused connection counts as yes, since noticing a dead worker is the proxy's job.
    """
    try:
        socket.create_connection(peer, _PERIOD).close()
    except OSError as error:
        return not isinstance(error, TimeoutError) and error.errno not in _UNREACHABLE
    return True
