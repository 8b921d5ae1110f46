"""Loads built-in programs: operations of the proxy that the client runs like executables.

`ifrt/builtin_programs.py` defines the requests that load them.
"""

import importlib
from typing import Any

import jax
import msgspec

from byways.base.errors import BywaysError


def load_builtin(backend: Any, request: dict[str, Any]) -> Any:
    programs = importlib.import_module("jax.extend.ifrt_programs").ifrt_programs
    return backend.compile_ifrt_program(
        programs.make_plugin_program(msgspec.json.encode(request).decode()),
        programs.make_plugin_compile_options(),
    )


def cluster_backend(function: str) -> Any:
    backend = jax.devices()[0].client
    if "proxy" not in (jax.config.jax_platforms or "").split(",")[:1]:
        raise BywaysError(
            f"byways.{function}() needs JAX to be a client of a cluster: call byways.connect() "
            "first, or start the program with `byways connect NAME -- COMMAND` or `byways run`"
        )
    return backend


def ask_proxy(backend: Any, kind: str, request: dict[str, Any]) -> Any:
    """Load and return the proxy's built-in program `kind`, such as "publish" or "interrupt".

    If the proxy refuses the request, this raises a `BywaysError` for the user to read.
    """
    try:
        return load_builtin(backend, {f"{kind}_request": request})
    except jax.errors.JaxRuntimeError as error:
        code, _, text = str(error).partition(": ")
        if "and must have one of" in text:
            raise BywaysError("the proxy's Byways is too old for this: upgrade it") from None
        if code != "INVALID_ARGUMENT":
            raise
        raise BywaysError(text) from None
