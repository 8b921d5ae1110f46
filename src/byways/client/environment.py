"""Points JAX at a cluster, either in this process or, through variables, in another."""

import contextlib
import importlib.util
import os
import socket
import sys
from collections.abc import Iterator, Mapping

from byways.base.address import Address, is_loopback
from byways.base.errors import BywaysError
from byways.base.logs import tell
from byways.client import plugin
from byways.client.own_weight import own_weight
from byways.client.relay.child import start_relay
from byways.ifrt import MAX_STORES, STORES_VARIABLE
from byways.observe import remote
from byways.protocol.relay import Hello, Purpose
from byways.transport import admission
from byways.transport.secret import TOKEN_VARIABLE, check_credential, read_credential

_DIAL_SECONDS = 10.0


def client_variables(target: Address) -> dict[str, str]:
    return {
        "JAX_PLATFORMS": "proxy",
        "JAX_BACKEND_TARGET": f"grpc://{target}",
        # Otherwise the client tries ALTS, which exists only on Google Cloud.
        "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS": "true",
    }


def relay_variables(relay: Address) -> dict[str, str]:
    return client_variables(relay) | {admission.RELAY_VARIABLE: str(relay)}


def variables_for(target: Address, token: str | None, relay: bool) -> dict[str, str]:
    """The variables that point a client at `target`.

    With `relay`, this starts a relay and points the client at that, unless `target` is already a
    relay or cannot accept one.
    """
    if relay and not admission.is_own_relay(target) and _takes_relay(target, token):
        return relay_variables(start_relay(target, token))
    return client_variables(target) | ({TOKEN_VARIABLE: token} if token else {})


def _takes_relay(target: Address, token: str | None) -> bool:
    if token and admission.tls_is_off():
        return False
    try:
        sock = socket.create_connection(target, _DIAL_SECONDS)
        admission.enter(sock, target, token, Hello(Purpose.HTTP)).close()
    except (admission.UnableError, OSError) as error:
        if token and not is_loopback(target.host):
            raise BywaysError(f"cannot connect to {target} over TLS: {error}") from None
        tell(f"connecting without a relay, so a dropped link loses the session: {error}")
        return False
    return True


def client_defaults() -> dict[str, str]:
    """Environment variables that quiet jaxlib's proxy client and limit its concurrent uploads.

    A variable that the user has already set keeps its value.
    """
    # At its usual log level, the stock client prints a stack trace on every clean exit.
    defaults = {"TF_CPP_MIN_LOG_LEVEL": "2", STORES_VARIABLE: MAX_STORES}
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def point_at(variables: Mapping[str, str]) -> None:
    """Make this process and its children use the cluster from now on."""
    os.environ.update(variables)
    _register_backend()
    _switch_jax(variables["JAX_PLATFORMS"], variables["JAX_BACKEND_TARGET"])
    plugin.initialize()  # JAX calls this only once, and may have done so under other settings.


def connect(target: str | None = None, token: str | None = None, relay: bool = True) -> None:
    """Make JAX in this process use a running cluster, even if it was imported or used before.

    `target` is the proxy: by default `JAX_BACKEND_TARGET`, or else that of `byways up`. Each call
    begins a new session, in which earlier arrays are of no use. The session outlives a dropped
    link, and is encrypted if there is a token, unless `relay` is false.
    """
    address = remote.target_address(target)
    own_weight()  # Report a bad BYWAYS_SHARE here, before the relay fails on it.
    if token is not None:
        check_credential(token, "the token")
    token = token or read_credential(None, TOKEN_VARIABLE)
    remote.call(address, token, "/status")  # JAX would take minutes to give up.
    _finish_callbacks()
    point_at(client_defaults() | variables_for(address, token, relay))


@contextlib.contextmanager
def pointed_at(variables: Mapping[str, str]) -> Iterator[None]:
    """Make this process and its children use the cluster within a `with` block."""
    before = {name: os.environ.get(name) for name in variables}
    settings = _jax_settings()
    try:
        point_at(variables)
        yield
    finally:
        _finish_callbacks()
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        _switch_jax(*settings)


def _finish_callbacks() -> None:
    """Wait for host callbacks, and discard their errors, which JAX has already logged.

    Otherwise dropping the backends would raise those errors.
    """
    if jax := sys.modules.get("jax"):
        with contextlib.suppress(jax.errors.JaxRuntimeError, ExceptionGroup):
            jax.effects_barrier()


def _jax_settings() -> tuple[str | None, str]:
    if jax := sys.modules.get("jax"):
        return jax.config.jax_platforms, jax.config.read("jax_backend_target")
    return os.environ.get("JAX_PLATFORMS"), os.environ.get("JAX_BACKEND_TARGET", "")


def _switch_jax(platforms: str | None, target: str) -> None:
    """Update JAX's settings if it is already imported, since it reads its variables only once."""
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", platforms)
        jax.config.update("jax_backend_target", target)
        importlib.import_module("jax.extend.backend").clear_backends()


def _register_backend() -> None:
    """Register pathwaysutils' "proxy" backend, if that is installed and jax is before 0.12.

    Such a jax has no proxy backend of its own, and so would have none with the Byways plugin off.
    """
    from importlib import metadata  # This import is slow, and `byways run` never gets here.

    release = tuple(map(int, metadata.version("jax").split(".")[:2]))
    if release < (0, 12) and importlib.util.find_spec("pathwaysutils"):
        with contextlib.suppress(RuntimeError):  # The backend is already registered and in use.
            importlib.import_module("pathwaysutils.proxy_backend").register_backend_factory()
