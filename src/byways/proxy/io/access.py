"""Decides who may use the proxy. Any client that is admitted can run code on every worker."""

import hmac
import os
from dataclasses import dataclass

from byways.base.address import Address, is_loopback
from byways.base.errors import BywaysError, Code, FailureError, refusal
from byways.protocol.plugin import TOKEN_KEY
from byways.transport.owner import owner
from byways.transport.secret import MONITOR_TOKEN_VARIABLE, TOKEN_VARIABLE, read_credential


@dataclass(frozen=True)
class Access:
    """The proxy's rules for admitting clients, and what one connection has proved so far."""

    token: str | None = None
    anyone: bool = False
    monitor: str | None = None
    """A second token, which gives read-only access to the HTTP routes."""
    require_tls: bool = False
    proved: str | None = None
    """The token that this connection has proved over TLS, if any."""
    relayed: bool = False
    """Whether this connection comes through an admitted relay, which has checked its user."""

    def check(self, peer: Address, own: Address, token: bytes | None) -> None:
        if self.relayed or (self.proved is not None and self.proved == self.token):
            return
        if self.require_tls and not (is_loopback(peer.host) or peer.host == own.host):
            raise refusal(
                "this proxy takes clients on other machines only over TLS, with its token in "
                f"{TOKEN_VARIABLE}. Start yours with `byways connect --target {own} -- COMMAND`",
                Code.UNAUTHENTICATED,
            )
        if self.token is not None:
            if not hmac.compare_digest(token or b"", self.token.encode()):
                sent = "a wrong one" if token else "none"
                raise refusal(
                    f"this proxy needs a token, and the client sent {sent}. "
                    f"Put it in {TOKEN_VARIABLE} for the client plugin and the byways command, or "
                    f"in the connection's initialization_data as {TOKEN_KEY!r}",
                    Code.UNAUTHENTICATED,
                )
        # Root is allowed: it can do anything anyway, and `kubectl port-forward` connects as root.
        elif not self.anyone and owner(peer, own) not in (os.geteuid(), 0):
            raise refusal(
                f"this proxy serves only the Unix user who started it (uid {os.geteuid()}). "
                "Connect as that user, or start the proxy with a token",
                Code.PERMISSION_DENIED,
            )

    def is_monitor(self, token: bytes | None) -> bool:
        token = self.proved.encode() if self.proved else token
        return self.monitor is not None and hmac.compare_digest(token or b"", self.monitor.encode())


def monitor_refusal() -> FailureError:
    return refusal("the monitor's token is only for looking", Code.PERMISSION_DENIED)


def read_monitor_token(token: str | None) -> str | None:
    monitor = read_credential(None, MONITOR_TOKEN_VARIABLE)
    if monitor is not None and monitor == token:
        raise BywaysError(
            f"{MONITOR_TOKEN_VARIABLE} is the same as the proxy's token, so it could run code on "
            "the workers: make another with `openssl rand -hex 32`"
        )
    return monitor
