"""Who may use the proxy. Whoever may can run code on every worker."""

import hmac
import ipaddress
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from byways.errors import Code, refusal
from byways.link.address import Address
from byways.link.plugin import TOKEN_KEY
from byways.link.secret import TOKEN_VARIABLE

_ESTABLISHED = "01"


@dataclass(frozen=True)
class Access:
    token: str | None = None
    anyone: bool = False

    def check(self, peer: Address, own: Address, token: bytes | None) -> None:
        if self.token is not None:
            if not hmac.compare_digest(token or b"", self.token.encode()):
                sent = "a wrong one" if token else "none"
                raise refusal(
                    f"this proxy needs a token, and the client sent {sent}. "
                    f"Put it in {TOKEN_VARIABLE} for the client plugin and the byways command, or "
                    f"in the connection's initialization_data as {TOKEN_KEY!r}",
                    Code.UNAUTHENTICATED,
                )
        # Root can do anything anyway, and `kubectl port-forward` connects as root.
        elif not self.anyone and _owner(peer, own) not in (os.geteuid(), 0):
            raise refusal(
                f"this proxy serves only the Unix user who started it (uid {os.geteuid()}). "
                "Connect as that user, or start the proxy with a token",
                Code.PERMISSION_DENIED,
            )


def _kernel_spellings(address: Address) -> set[str]:
    """As /proc/net/tcp and tcp6 write an address. An IPv4 one may be in either."""
    ip = ipaddress.ip_address(address.host.removeprefix("::ffff:"))
    forms = [ip.packed] + [bytes(10) + b"\xff\xff" + ip.packed] * (ip.version == 4)
    return {
        "".join(
            f"{int.from_bytes(raw[at : at + 4], sys.byteorder):08X}" for at in range(0, len(raw), 4)
        )
        + f":{address.port:04X}"
        for raw in forms
    }


def _owner(peer: Address, own: Address) -> int | None:
    """The user whose socket on this machine is the other end of a connection."""
    local, remote = _kernel_spellings(peer), _kernel_spellings(own)
    tables = [path for path in map(Path, ("/proc/net/tcp6", "/proc/net/tcp")) if path.exists()]
    for table in tables * 3:  # A table that changes while it is read may skip a row.
        for row in map(str.split, table.read_text().splitlines()):
            # A socket that its owner has closed is listed as root's.
            if row[1] in local and row[2] in remote and row[3] == _ESTABLISHED and row[9] != "0":
                return int(row[7])
    return None
