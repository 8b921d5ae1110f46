"""Testing that other workers can be reached, over the same kind of link as a transfer uses."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from byways.base.address import Address
from byways.protocol import bulk, reports
from byways.protocol import instructions as ins
from byways.transport.blocking_stream import DialedLink


def try_peers(
    instruction: ins.Reach, own_lease: str, secret: bytes, report: Callable[[reports.Reached], None]
) -> None:
    def attempt(peer: tuple[Address, str]) -> str | None:
        address, lease = peer
        try:
            with closing(DialedLink(address, secret, instruction.timeout)) as link:
                link.socket.settimeout(instruction.timeout)
                link.send(ins.Carry(lease, own_lease))
                link.send(bulk.Sync())
                link.receive(bulk.decode_bulk)
        except OSError as error:
            return str(error)
        return None

    try:
        with ThreadPoolExecutor(max(len(instruction.peers), 1), "reach") as pool:
            errors = list(pool.map(attempt, instruction.peers))
    except RuntimeError as error:  # The system has no more threads.
        errors = [str(error)] * len(instruction.peers)
    report(reports.Reached(instruction.query, errors))
