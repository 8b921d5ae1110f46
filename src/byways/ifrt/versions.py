"""Agreeing on a protocol version with a client, and telling which jaxlib it has.

The stock client never names its release, but nearly every release offers versions of its own.
"""

import functools
import importlib.metadata
import re
from typing import NamedTuple

from byways.base.errors import Code, Failure, FailureError, refusal
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt import wire

# What the clients in jax 0.10.2 to 0.12.2 negotiate. Raise a limit only after testing it.
PROTOCOLS = range(21, 29 + 1)  # 29 adds only the dtype of raw bytes.
SERDES = range(3, 7 + 1)
OLDEST_JAX, NEWEST_JAX = (0, 10, 2), (0, 12, 2)


class Release(NamedTuple):
    """The protocol versions that a jaxlib release offers, by which the proxy recognizes it."""

    names: tuple[str, ...]
    """The jaxlib releases that offer the same versions, and so cannot be told apart."""
    protocols: tuple[int, int]
    serdes: tuple[int, int]
    stablehlo: str | None
    """The StableHLO version of this release's programs. None if negotiation already fails."""


RELEASES = (
    Release(("0.10.0", "0.10.1"), (16, 25), (0, 2), None),
    Release(("0.10.2",), (16, 25), (0, 3), "1.13.7"),
    Release(("0.11.0",), (16, 25), (0, 4), "1.14.0"),
    Release(("0.11.1",), (16, 25), (0, 5), "1.15.0"),
    Release(("0.11.2",), (16, 25), (0, 6), "1.16.2"),
    Release(("0.12.0", "0.12.0.1"), (16, 25), (2, 6), "1.16.3"),
    Release(("0.12.1",), (16, 28), (3, 7), "1.19.0"),
    Release(("0.12.2",), (16, 29), (4, 7), "1.20.0"),
)
_NAME = re.compile(rb"[0-9][0-9A-Za-z.+]{0,39}")
_PRODUCER = re.compile(rb"ML\xefR.{1,9}?StableHLO_v([0-9.]{1,20})\0", re.DOTALL)
_NAMED_SHARDINGS_OFF = wire.varint(452 << 3) + wire.varint(0)  # xla_enable_hlo_sharding_v3
_NAMED_SHARDINGS_SINCE = (0, 11, 2)


@functools.cache
def own_jaxlib() -> str:
    """The installed jaxlib's version, found without importing jaxlib, which the head must not."""
    return importlib.metadata.version("jaxlib")


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version)[:3]))


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def if_untested() -> str | None:
    """A warning if the installed jaxlib is newer than any that this Byways was tested with."""
    if release_of(own_jaxlib()) <= NEWEST_JAX:
        return None
    return (
        f"jaxlib {own_jaxlib()} is newer than this Byways was tested with. If that is the cause, "
        f"upgrade Byways or install jax=={_dotted(NEWEST_JAX)}"
    )


def _spell(names: tuple[str, ...]) -> str:
    return f"jaxlib {' or '.join(names)}" if names else "a jaxlib that this Byways does not know"


class ClientJaxlib(NamedTuple):
    """The jaxlib releases that a client may have. Empty if its release is unknown."""

    names: tuple[str, ...] = ()

    @classmethod
    def offering(cls, lowest: pb.Version, highest: pb.Version) -> "ClientJaxlib":
        offer = (
            (lowest.protocol_version, highest.protocol_version),
            (lowest.ifrt_serdes_version_number, highest.ifrt_serdes_version_number),
        )
        return cls(next((r.names for r in RELEASES if (r.protocols, r.serdes) == offer), ()))

    def stated(self, name: bytes) -> "ClientJaxlib":
        """Return the jaxlib release `name`, which the client plugin has reported.

        If `name` is malformed, return `self`, which was guessed from the client's protocol
        versions.
        """
        return ClientJaxlib((name.decode(),)) if _NAME.fullmatch(name) else self

    def explain(self, failure: Failure) -> Failure:
        """Add a note to a compilation's failure if the client's jaxlib is not the cluster's.

        Such a mismatch can cause any error in the compiler.
        """
        if own_jaxlib() in self.names:
            return failure
        note = f"{self}. If that is the cause, install the same jax at both ends"
        return Failure(failure.code, f"{failure.message.rstrip()}\n{note}")

    def __str__(self) -> str:
        return f"The client has {_spell(self.names)}, and the cluster has jaxlib {own_jaxlib()}"


def unreadable(module: bytes, error: Exception) -> FailureError:
    """The error for a module that this jaxlib cannot read, naming the jaxlib that wrote it.

    The name comes from the module, since a worker that compiles knows nothing of the client.
    """
    writer = ""
    if match := _PRODUCER.match(module):
        stablehlo = match[1].decode()
        names = next((r.names for r in RELEASES if r.stablehlo == stablehlo), ())
        writer = f", which {_spell(names)} wrote in StableHLO {stablehlo}"
    return refusal(
        f"the server's jaxlib {own_jaxlib()} cannot read this program{writer}. Use the same jax "
        f"version in the client and on the cluster. {error}",
        Code.FAILED_PRECONDITION,
    )


def fit_options(options: pb.CompileOptions) -> None:
    """Turn named shardings off for an older jaxlib. A newer client sends them as its default."""
    build = options.executable_build_options
    if release_of(own_jaxlib()) < _NAMED_SHARDINGS_SINCE and build.HasField("debug_options"):
        build.debug_options.MergeFromString(_NAMED_SHARDINGS_OFF)  # The last value counts.


def negotiate(lowest: pb.Version, highest: pb.Version) -> pb.Version:
    """The newest versions that both ends know. A client aborts on an unknown version."""

    def newest(what: str, ours: range, field: str) -> int:
        low, high = getattr(lowest, field), getattr(highest, field)
        version: int = min(high, ours[-1])
        if version < max(low, ours[0]):
            raise refusal(
                f"client and server failed to agree on the {what} version: the client supports "
                f"[{low}, {high}] and this Byways server [{ours[0]}, {ours[-1]}]. "
                f"{ClientJaxlib.offering(lowest, highest)}. "
                f"Use jax {_dotted(OLDEST_JAX)} to {_dotted(NEWEST_JAX)} in the client, or upgrade "
                "Byways"
            )
        return version

    return pb.Version(
        protocol_version=newest("protocol", PROTOCOLS, "protocol_version"),
        ifrt_serdes_version_number=newest("serialization", SERDES, "ifrt_serdes_version_number"),
    )
