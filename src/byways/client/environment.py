"""Pointing JAX at a cluster: in another process through variables, or in this one."""

import contextlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping

from byways.client import plugin
from byways.link.address import Address


def client_variables(target: Address) -> dict[str, str]:
    return {
        "JAX_PLATFORMS": "proxy",
        "JAX_BACKEND_TARGET": f"grpc://{target}",
        # Otherwise the client tries ALTS, which exists only on Google Cloud.
        "IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS": "true",
    }


@contextlib.contextmanager
def pointed_at(variables: Mapping[str, str]) -> Iterator[None]:
    """Within this block, this process and its children use the cluster."""
    before = {name: os.environ.get(name) for name in variables}
    settings = _jax_settings()
    os.environ.update(variables)
    try:
        _register_backend()
        _switch_jax(variables["JAX_PLATFORMS"], variables["JAX_BACKEND_TARGET"])
        plugin.initialize()  # JAX calls it only once, which may have been for other settings.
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
    """Dropping the backends would raise for those that failed, which JAX has already logged."""
    if jax := sys.modules.get("jax"):
        with contextlib.suppress(jax.errors.JaxRuntimeError, ExceptionGroup):
            jax.effects_barrier()


def _jax_settings() -> tuple[str | None, str]:
    if jax := sys.modules.get("jax"):
        return jax.config.jax_platforms, jax.config.read("jax_backend_target")
    return os.environ.get("JAX_PLATFORMS"), os.environ.get("JAX_BACKEND_TARGET", "")


def _switch_jax(platforms: str | None, target: str) -> None:
    """JAX reads the variables once, on import."""
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", platforms)
        jax.config.update("jax_backend_target", target)
        importlib.import_module("jax.extend.backend").clear_backends()


def _register_backend() -> None:
    """Before 0.12, jax gets its proxy backend from the plugin, or else from pathwaysutils."""
    release = tuple(map(int, importlib.metadata.version("jax").split(".")[:2]))
    if release < (0, 12) and importlib.util.find_spec("pathwaysutils"):
        with contextlib.suppress(RuntimeError):  # It is registered and in use already.
            importlib.import_module("pathwaysutils.proxy_backend").register_backend_factory()
