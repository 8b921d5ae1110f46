"""Trying the way to other workers, as a transfer would take it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from byways.link import instructions as ins
from byways.link.address import Address
from byways.link.blocking import Link


def try_peers(
    order: ins.Reach, own_lease: str, secret: bytes, report: Callable[[ins.Reached], None]
) -> None:
    def attempt(peer: tuple[Address, str]) -> str | None:
        address, lease = peer
        try:
            with closing(Link.dial(address, secret, order.timeout)) as link:
                link.socket.settimeout(order.timeout)
                link.send(ins.Carry(lease, own_lease))
                link.send(ins.Sync())
                link.receive(ins.decode_bulk)
        except OSError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(max(len(order.peers), 1), "reach") as pool:
        report(ins.Reached(order.token, list(pool.map(attempt, order.peers))))
