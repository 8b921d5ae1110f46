"""Reaching the resource manager, which may not be there yet, or may be restarting."""

import logging
from collections.abc import Callable

from byways.base.address import Address
from byways.base.errors import BywaysError
from byways.transport import blocking
from byways.transport.retry import Backoff, Policy, retry
from byways.transport.secret import HandshakeError

logger = logging.getLogger(__name__)

DIAL_SECONDS = 5.0


def waiting_for_manager(
    address: Address, seconds: float, flag: str, hold_on: Callable[[], bool] = bool
) -> Policy:
    """The retry policy for dialing the resource manager.

    The policy raises `BywaysError` after `seconds` without an answer, unless `hold_on()` is true.
    The error tells the user to check `flag`.
    """
    backoff, told = Backoff(seconds, DIAL_SECONDS), False

    def pause_after(error: OSError, elapsed: float) -> float:
        nonlocal told
        if isinstance(error, HandshakeError):
            raise BywaysError(f"cannot join {address}: {error}") from None
        text = str(error) or "no answer"
        if backoff.spent and not hold_on():
            raise BywaysError(
                f"no resource manager answered at {address} for {seconds:g} s "
                f"({text}). Start it, or check {flag}"
            ) from None
        if not told:
            logger.info("waiting for the resource manager at %s (%s)", address, text)
            told = True
        return backoff.pause_after(elapsed)

    return pause_after


def dial_manager(
    address: Address,
    secret: bytes,
    patience: float,
    hold_on: Callable[[], bool] = bool,
    flag: str = "--resource-manager",
) -> blocking.Link:
    policy = waiting_for_manager(address, patience, flag, hold_on)
    return retry(lambda: blocking.Link.dial(address, secret, DIAL_SECONDS), policy)
