"""How a relay or a command opens a connection to the proxy, without ever sending its token.

    client: BYWAYS RELAY <version>, and whether it has a token
    proxy:  the same
    if both have a token: TLS begins, and each end proves that it has the token, the client first
    client: `Hello`
    proxy:  `Welcome`

The proxy's certificate is self-signed. A proof covers that certificate and a nonce of each end, as
with SCRAM's channel binding (RFC 5929). A man in the middle has to show another certificate, and so
can pass neither proof on.
"""

import hashlib
import hmac
import os
import secrets
import socket
from collections.abc import Callable, Sequence

import msgspec

from byways.base.address import Address
from byways.base.errors import BywaysError, Code, FailureError, LinkError, refusal
from byways.protocol.messages import encode
from byways.protocol.relay import Hello, Welcome
from byways.transport.handshake import ENCRYPT, HungUpError, Steps, T, shake_hands
from byways.transport.secret import TOKEN_VARIABLE

TLS_VARIABLE = "BYWAYS_TLS"
RELAY_VARIABLE = "BYWAYS_RELAY"
"""The variable with the local relay's address. The relay has the token, so clients need none."""
MAGIC = b"BYWAYS RELAY "
GREETING = MAGIC + b"1"
TOKENLESS_GREETING = GREETING + b"-\n"
_SIZE = 32
_NO_PROOF = bytes(_SIZE)
_REMEDY = f"To send the token in the clear instead, set {TLS_VARIABLE}=0"


class UnableError(BywaysError):
    """The other end cannot do this handshake, though it may accept a plain connection."""


class StrangerError(UnableError):
    """The other end answered, and is not a Byways proxy."""


def tls_is_off() -> bool:
    return os.environ.get(TLS_VARIABLE, "").strip().lower() in ("0", "off", "false", "no")


def is_own_relay(address: Address) -> bool:
    return os.environ.get(RELAY_VARIABLE) == str(address)


def _proof(token: str, side: bytes, certificate: bytes, nonces: bytes) -> bytes:
    subject = GREETING + side + hashlib.sha256(certificate).digest() + nonces
    return hmac.digest(token.encode(), subject, "sha256")


def _greeting(has_token: bool) -> bytes:
    return GREETING + b"+\n" if has_token else TOKENLESS_GREETING


def packed(message: Hello | Welcome) -> bytes:
    body = encode(message)
    return len(body).to_bytes(2, "big") + body


def _read(before: bytes, kind: type[T]) -> Steps[T]:
    body = yield b"", int.from_bytes((yield before, 2), "big")
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except msgspec.MsgspecError as error:
        raise LinkError(f"unreadable message: {error}") from None


def ask_in(where: object, token: str | None, hello: Callable[[], Hello]) -> Steps[Welcome]:
    """The client's half of the handshake. Raises `FailureError` if the proxy refuses."""
    greeting = _greeting(token is not None)
    try:
        answer = yield greeting, len(greeting)
    except HungUpError as error:
        if not (answer := error.heard):  # Another kind of server may send fewer bytes.
            raise
    remedy = f". {_REMEDY}" * (token is not None)
    if not answer.startswith((MAGIC, b"BYWAYS PLUGIN ")):
        text = f"what listens at {where} is not a Byways proxy, or is an HTTP proxy in front of one"
        raise StrangerError(f"{text}: check the port, or use a plain TCP tunnel{remedy}")
    if answer not in (_greeting(True), _greeting(False)):
        text = f"the proxy at {where} is of another Byways release, which knows no such relay"
        raise UnableError(f"{text}: install the same at both ends{remedy}")
    if token is not None:
        if answer != greeting:
            text = f"the proxy at {where} has no token, so it cannot prove to be the one you mean"
            raise UnableError(f"{text}. If it is, unset {TOKEN_VARIABLE}")
        certificate = yield ENCRYPT
        own = secrets.token_bytes(_SIZE)
        nonces = own + (yield own, _SIZE)
        proof = yield _proof(token, b"C", certificate, nonces), _SIZE
        if not hmac.compare_digest(proof, _proof(token, b"P", certificate, nonces)):
            raise refusal(
                f"the proxy at {where} needs a token, and the client has a wrong one, or else "
                f"something in between poses as the proxy. Check {TOKEN_VARIABLE}",
                Code.UNAUTHENTICATED,
            )
    welcome = yield from _read(packed(hello()), Welcome)
    if welcome.refusal is not None:
        raise FailureError(welcome.refusal)
    return welcome


def hear_out(greeting: bytes, tokens: Sequence[str]) -> Steps[tuple[str | None, Hello]]:
    """The proxy's half of the handshake. Returns the token proved, if any, and the `Hello`."""
    greeting += yield b"", max(0, len(_greeting(True)) - len(greeting))
    answer = _greeting(bool(tokens))
    if greeting != _greeting(True) or not tokens:
        if greeting != _greeting(False):
            yield answer, 0
            raise LinkError("it is of another release, or has a token where this proxy has none")
        return None, (yield from _read(answer, Hello))
    yield answer, 0
    certificate = yield ENCRYPT
    own = secrets.token_bytes(_SIZE)
    nonces = (yield b"", _SIZE) + own
    proof = yield own, _SIZE
    for token in tokens:
        if hmac.compare_digest(proof, _proof(token, b"C", certificate, nonces)):
            return token, (yield from _read(_proof(token, b"P", certificate, nonces), Hello))
    yield _NO_PROOF, 0
    raise refusal("it has a wrong token", Code.UNAUTHENTICATED)


def enter(sock: socket.socket, where: object, token: str | None, hello: Hello) -> socket.socket:
    """Do the client's handshake, blocking. Returns the socket to use, or closes it on failure."""
    return shake_hands(sock, ask_in(where, token, lambda: hello))[0]
