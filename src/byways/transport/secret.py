"""The cluster secret, and the proof of it that opens every link."""

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

from byways.base.address import is_loopback
from byways.base.errors import BywaysError, LinkError
from byways.transport.handshake import Steps

SECRET_VARIABLE = "BYWAYS_SECRET"
TOKEN_VARIABLE = "BYWAYS_TOKEN"
MONITOR_TOKEN_VARIABLE = "BYWAYS_MONITOR_TOKEN"
MIN_LENGTH = 16

LINK_VERSION = 5
_MAGIC = b"BYWAYS"


class HandshakeError(LinkError):
    """The other end is not of this cluster and link version, so retrying will not help."""


def read_credential(path: str | Path | None, variable: str) -> str | None:
    """Read a secret or token from a file or the environment, never from a command line."""
    if path is not None:
        try:
            text, source = Path(path).read_text("utf-8-sig").strip(), str(path)
        except (OSError, UnicodeError) as error:
            raise BywaysError(f"cannot read {path}: {error}") from None
    elif os.environ.get(variable):
        text, source = os.environ[variable].strip(), variable
    else:
        return None
    check_credential(text, source)
    return text


def check_credential(text: str, source: str) -> None:
    if len(text) < MIN_LENGTH or not (text.isascii() and text.isprintable()):
        raise BywaysError(
            f"{source} must hold one line of at least {MIN_LENGTH} ASCII characters: make one with "
            "`openssl rand -hex 32`"
        )


def check_exposure(host: str, token: str | None, allow_anyone: bool, require_tls: bool) -> None:
    if require_tls and not token:
        raise BywaysError(
            f"--require-tls needs a token: set {TOKEN_VARIABLE}, or give --token-file"
        )
    if not (is_loopback(host) or token or allow_anyone):
        raise BywaysError(
            f"whoever reaches a proxy on {host} can run code on every worker. Keep it on loopback "
            f"and use a tunnel, require a token ({TOKEN_VARIABLE} or --token-file), or accept the "
            "risk with --allow-anyone"
        )


def load_secret(path: str | None = None) -> bytes:
    """The cluster secret. With no file or variable, use or create one in the config folder."""
    secret = read_credential(path, SECRET_VARIABLE)
    if secret is None:
        home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        default = home / "byways" / "secret"
        if not default.exists():
            _create(default)
        secret = read_credential(default, SECRET_VARIABLE)
    assert secret is not None
    return secret.encode()


def _create(path: Path) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(secrets.token_hex(32) + "\n")
            draft.flush()
            with contextlib.suppress(FileExistsError):  # Roles that start together race here.
                os.link(draft.name, path)
    except OSError as error:
        raise BywaysError(
            f"cannot create {path} ({error}): set {SECRET_VARIABLE} or pass --secret-file"
        ) from None


def prove(secret: bytes, dialing: bool) -> Steps[None]:
    """Either end's half of the mutual proof of the cluster secret.

    Each end sends a greeting with a nonce, then a MAC of both greetings and of which end it is.
    """
    own = _MAGIC + LINK_VERSION.to_bytes(2, "big") + secrets.token_bytes(32)
    other = yield own, len(own)
    if not other.startswith(_MAGIC):
        raise HandshakeError("it is not a Byways resource manager or worker; check the port")
    version = int.from_bytes(other[len(_MAGIC) : len(_MAGIC) + 2], "big")
    if version != LINK_VERSION:
        raise HandshakeError(
            f"it speaks link version {version} and this process {LINK_VERSION}; install the "
            "same Byways release on every host"
        )
    both = own + other if dialing else other + own
    dialer, listener = (hmac.digest(secret, side + both, "sha256") for side in (b"D", b"L"))
    given, expected = (dialer, listener) if dialing else (listener, dialer)
    if not hmac.compare_digest((yield given, len(expected)), expected):
        raise HandshakeError(
            f"it has another cluster secret; give every role the same {SECRET_VARIABLE} or "
            "--secret-file"
        )
