"""Connects JAX to a proxy, and turns the plugin's features on only if that proxy is Byways.

JAX and pathwaysutils each register a backend factory of their own, in either order. Both end in
`ifrt_proxy.get_client`, so that is where the plugin steps in.
"""

import contextlib
import functools
import importlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from byways.base.address import Address, is_loopback
from byways.base.errors import BywaysError, FailureError
from byways.base.process import relaxed_timers
from byways.client import features, switch
from byways.client.channel import Channel, OtherVersionError, SilenceError
from byways.client.own_weight import own_weight
from byways.client.relay.child import start_relay
from byways.ifrt import MAX_STORES, STORES_VARIABLE
from byways.ifrt.versions import own_jaxlib
from byways.protocol.plugin import CHANNEL_KEY, JAXLIB_KEY, SHARE_KEY, TOKEN_KEY
from byways.protocol.relay import Hello, Purpose
from byways.transport import admission
from byways.transport.secret import TOKEN_VARIABLE

logger = logging.getLogger(__name__)

TIMEOUT_VARIABLE = "PATHWAYS_PROXY_CONNECTION_TIMEOUT_SECS"
_PLAIN_VARIABLE = "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS"
_WEB_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_GRPC_DEFAULT_PORT = 443
_DEFAULT_SECONDS = 120
_RETRY_SECONDS = 0.25
_NOTICE_SECONDS = 3.0
_STOCK_TURN_SECONDS = 10

GetClient = Callable[[str, Any], Any]

_lock = threading.Lock()


@functools.cache
def install() -> None:
    os.environ.setdefault(STORES_VARIABLE, MAX_STORES)
    backend = importlib.import_module("jax.extend.backend")
    proxy = backend.ifrt_proxy
    stock = proxy.get_client

    @functools.wraps(stock)
    def get_client(proxy_server_address: str, options: Any) -> Any:
        if not switch.enabled():
            return stock(proxy_server_address, options)
        return connect(stock, proxy_server_address, options)

    def make_client() -> Any:
        target = jax.config.read("jax_backend_target")  # type: ignore[no-untyped-call]
        if not target:
            raise BywaysError("name the proxy: set JAX_BACKEND_TARGET=grpc://HOST:PORT")
        options = proxy.ClientConnectionOptions()
        options.connection_timeout_in_seconds = _patience(options)
        return proxy.get_client(target, options)

    proxy.get_client = get_client
    if jax.__version_info__ < (0, 12):  # Later releases register the backend themselves.
        with contextlib.suppress(RuntimeError):  # The backend is already registered and in use.
            backend.register_backend_factory("proxy", make_client, priority=-1)


def connect(stock: GetClient, target: str, options: Any) -> Any:
    """Connect to the proxy at `target`, and return JAX's backend for it.

    `stock` is jaxlib's own `get_client`. Like that, this waits for a proxy that is not up yet, but
    it uses no ALTS (Google Cloud's gRPC credentials) with a Byways proxy.
    """
    try:
        address = Address.parse(target, _GRPC_DEFAULT_PORT)
    except BywaysError:
        return stock(target, options)  # The target is not HOST:PORT, but gRPC may know it.
    # The caller's token overrides the variable. The plugin sends neither before a greeting.
    own = (options.initialization_data or {}).get(TOKEN_KEY)
    token = own or os.environ.get(TOKEN_VARIABLE, "").strip().encode(errors="replace")
    if admission.is_own_relay(address):
        token = b""
    encrypt = bool(token) and not (is_loopback(address.host) or admission.tls_is_off())
    patience, started, told = _patience(options), time.monotonic(), False
    # gRPC would go through a web proxy, so our failure to reach the server says nothing.
    indirect = not is_loopback(address.host) and any(map(os.environ.get, _WEB_PROXY_VARIABLES))
    while True:
        try:
            if encrypt:
                address = _encrypted(address, token)
                target, token, encrypt, indirect = f"grpc://{address}", b"", False, False
            channel = Channel(address, token)
        except OtherVersionError:
            channel = None
            break
        except admission.StrangerError:
            if token and not own:
                _offer_token(address, options, token)
            return stock(target, options)
        except OSError as error:
            detail, silent = str(error), isinstance(error, SilenceError)
        else:
            break
        waited = time.monotonic() - started
        if indirect or (silent and waited >= min(_NOTICE_SECONDS, patience)):
            # The server may speak ALTS, or be a tunnel whose far end is not up yet. So alternate
            # between the stock client's attempts and ours.
            turn = max(1, min(_STOCK_TURN_SECONDS, int(patience - waited)))
            options.connection_timeout_in_seconds = turn
            try:
                return stock(target, options)
            except Exception:
                if time.monotonic() - started >= patience:
                    raise
            finally:
                options.connection_timeout_in_seconds = patience
        elif waited >= patience:
            raise BywaysError(
                f"no proxy answered at {address} for {patience} s ({detail}). Start one with "
                f"`byways up`, check JAX_BACKEND_TARGET, or raise {TIMEOUT_VARIABLE}"
            )
        if waited >= _NOTICE_SECONDS and not told:
            logger.warning("byways: waiting for a proxy at %s (%s)", address, detail)
            told = True
        time.sleep(_RETRY_SECONDS)
    return _join(stock, target, options, token, channel)


def _encrypted(address: Address, token: bytes) -> Address:
    """Start a local relay that encrypts traffic to the proxy, and return the relay's address.

    This first connects over TLS itself, so that it raises if the proxy refuses `token`.
    """
    sock, text = socket.create_connection(address, _STOCK_TURN_SECONDS), token.decode()
    try:
        admission.enter(sock, address, text, Hello(Purpose.HTTP)).close()
    except FailureError as error:
        raise BywaysError(str(error)) from None
    except OSError as error:
        raise SilenceError(str(error)) from None
    return start_relay(address, text)


def _offer_token(address: Address, options: Any, token: bytes) -> None:
    """Send the token to a server that did not greet as Byways, but only if TLS is turned off.

    The server may be another maker's, or it may be nginx in front of a Byways proxy.
    """
    if admission.tls_is_off():
        options.initialization_data = dict(options.initialization_data or {}) | {TOKEN_KEY: token}
    else:
        logger.warning(
            "byways: %s is not sent, since what answers at %s is not a Byways proxy. If it is an "
            "HTTP/2 proxy in front of one, set %s=0 to send the token through it in the clear",
            TOKEN_VARIABLE,
            address,
            admission.TLS_VARIABLE,
        )


def _join(
    stock: GetClient, target: str, options: Any, token: bytes, channel: Channel | None
) -> Any:
    data = dict(options.initialization_data or {})
    data[JAXLIB_KEY] = own_jaxlib().encode()
    if weight := own_weight():
        data.setdefault(SHARE_KEY, str(weight).encode())
    data.pop(TOKEN_KEY, None)
    if token:
        data[TOKEN_KEY] = token
    if channel is not None:
        data[CHANNEL_KEY] = channel.key
    options.initialization_data = data
    try:
        with _plain_text(), relaxed_timers():
            backend = stock(target, options)
    except BaseException:
        if channel is not None:
            channel.close()
        raise
    features.turn_on(backend, channel)
    return backend


def _patience(options: Any) -> int:
    if options.connection_timeout_in_seconds is not None:
        return int(options.connection_timeout_in_seconds)
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_SECONDS)
    if not (text.isascii() and text.isdigit() and 0 < int(text[:10]) < 10**9):
        raise BywaysError(f"{TIMEOUT_VARIABLE} is {text!r}: give a whole number of seconds")
    return int(text)


@contextlib.contextmanager
def _plain_text() -> Iterator[None]:
    """Make jaxlib's proxy client connect without gRPC credentials, within a `with` block.

    This sets an environment variable and restores it afterwards, since a later connection or a
    child process may need ALTS, Google Cloud's credentials.
    """
    with _lock:
        before = os.environ.get(_PLAIN_VARIABLE)
        os.environ[_PLAIN_VARIABLE] = "true"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_PLAIN_VARIABLE]
            else:
                os.environ[_PLAIN_VARIABLE] = before
