"""Flags that several commands share, other than the cluster settings in `flags.py`."""

import argparse
from typing import Any

from byways.base.address import MANAGER_PORT, PROXY_PORT
from byways.observe import remote
from byways.protocol import membership as mem
from byways.transport.secret import SECRET_VARIABLE, TOKEN_VARIABLE, read_credential

Parser = argparse.ArgumentParser


def add_token(parser: Parser, about: str) -> None:
    about = f"{about} (default: ${TOKEN_VARIABLE})"
    parser.add_argument("--token-file", metavar="PATH", help=about)


def read_token(options: argparse.Namespace) -> str | None:
    return read_credential(options.token_file, TOKEN_VARIABLE)


def add_secret(parser: Parser) -> None:
    parser.add_argument(
        "--secret-file",
        metavar="PATH",
        help=f"the cluster secret (default: ${SECRET_VARIABLE}, or ~/.config/byways/secret)",
    )


def add_member(parser: Parser) -> None:
    """Adds the flags of the roles that join a resource manager: the proxy and the worker."""
    add = parser.add_argument
    add(
        "--resource-manager",
        default=f"127.0.0.1:{MANAGER_PORT}",
        metavar="HOST:PORT",
        help="default: %(default)s",
    )
    add_secret(parser)
    add(
        "--startup-timeout",
        type=float,
        default=mem.DEFAULT_STARTUP_TIMEOUT,
        metavar="SECONDS",
        help="how long to wait for the resource manager at first (default: %(default)g)",
    )
    add(
        "--grace-period",
        type=float,
        default=mem.DEFAULT_GRACE_PERIOD,
        metavar="SECONDS",
        help="how long to outlive the resource manager (default: %(default)g)",
    )


def add_target(parser: Parser) -> None:
    parser.add_argument(
        "--target",
        metavar="HOST:PORT",
        help=f"the proxy (default: $JAX_BACKEND_TARGET, or 127.0.0.1:{PROXY_PORT})",
    )
    add_token(parser, "the proxy's token")


def add_client(parser: Parser) -> None:
    parser.add_argument("client", metavar="CLIENT", help="its number or address in `byways status`")


def call_target(options: argparse.Namespace, path: str, body: Any = None) -> dict[str, Any]:
    return remote.call(remote.target_address(options.target), read_token(options), path, body)
