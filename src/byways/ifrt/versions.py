"""Agreeing on a protocol version with a client."""

from byways.errors import refusal
from byways.ifrt import ifrt_pb2 as pb

# What the clients in jax 0.10.2 to 0.12.1 negotiate. Raise a limit only after testing it.
PROTOCOLS = range(21, 28 + 1)
SERDES = range(3, 7 + 1)


def negotiate(lowest: pb.Version, highest: pb.Version) -> pb.Version:
    """The newest versions that both ends know. A client aborts on any that it does not."""
    return pb.Version(
        protocol_version=_newest(
            "protocol", PROTOCOLS, lowest.protocol_version, highest.protocol_version
        ),
        ifrt_serdes_version_number=_newest(
            "serialization",
            SERDES,
            lowest.ifrt_serdes_version_number,
            highest.ifrt_serdes_version_number,
        ),
    )


def _newest(what: str, ours: range, lowest: int, highest: int) -> int:
    version = min(highest, ours[-1])
    if version < max(lowest, ours[0]):
        raise refusal(
            f"client and server failed to agree on the {what} version: the client supports "
            f"[{lowest}, {highest}] and this Byways server [{ours[0]}, {ours[-1]}]. "
            "Use jax 0.10.2 to 0.12.1 in the client, or upgrade Byways"
        )
    return version
