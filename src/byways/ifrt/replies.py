"""Encoding the replies on a client's request stream.

The client keeps a *user context* (a traceback) for every request that names one, until a reply
releases it. It applies releases in the order of `seq_num`, which counts only some replies: a gap
leaks its memory, and a release too many aborts it.
"""

import struct

import msgspec

from byways.base.errors import Code, Failure
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.wire import opening, varint

_PLACEMENT_DATA_LOSS = "type.googleapis.com/learning_pathways.PlacementDataLoss"
_NEVER = 1 << 62
_EMPTY_BODIES = [opening(number, 0) for number in range(64)]
# Response.Metadata by hand: op_id alone, or op_id, a released context and then seq_num.
_BARE = struct.Struct("<BBBQ")
_RELEASING = struct.Struct("<BBBQBQB")


class ReplyTo(msgspec.Struct, frozen=True, gc=False):
    """What the proxy keeps of a request in order to reply to it, now or later."""

    id: int
    context: int
    field: int


class Replies:
    """Encodes the replies to one client's requests.

    The client keeps each request's traceback (its user context) until a reply releases it, so this
    also tracks which are yet to be released.
    """

    def __init__(self) -> None:
        self._sequence = 0
        self._unreleased: list[int] = []

    def success(self, reply_to: ReplyTo, body: bytes = b"") -> bytes:
        sequence, self._sequence = self._sequence, self._sequence + 1
        tail = opening(reply_to.field, len(body)) + body if body else _EMPTY_BODIES[reply_to.field]
        if reply_to.context and not self._unreleased:
            number = varint(sequence)
            size = 19 + len(number)
            return (
                _RELEASING.pack(0x0A, size, 0x09, reply_to.id, 0x21, reply_to.context, 0x18)
                + number
                + tail
            )
        released, self._unreleased = self._unreleased, []
        if reply_to.context:
            released.append(reply_to.context)
        metadata = pb.Response.Metadata(
            op_id=reply_to.id, seq_num=sequence, destroyed_user_context_ids=released
        )
        return pb.Response(response_metadata=metadata).SerializeToString() + tail

    def initial(self, reply_to: ReplyTo, body: bytes) -> bytes:
        """Encode the reply to the Init request, with a `seq_num` so high that it is never reached.

        Replies let the client free its requests' tracebacks, in `seq_num` order. The client keeps
        this reply for ever, so with an ordinary number it would hold up all later ones.
        """
        if reply_to.context:
            self._unreleased.append(reply_to.context)
        metadata = pb.Response.Metadata(op_id=reply_to.id, seq_num=_NEVER)
        head = pb.Response(response_metadata=metadata).SerializeToString()
        return head + opening(reply_to.field, len(body)) + body

    def uncounted(self, reply_to: ReplyTo, body: bytes = b"") -> bytes:
        """Encode a success reply that has no sequence number.

        The client does not count the replies to Delete, to a Delete's CheckFuture, or to Destruct.
        """
        tail = opening(reply_to.field, len(body)) + body if body else _EMPTY_BODIES[reply_to.field]
        return _BARE.pack(0x0A, 9, 0x09, reply_to.id) + tail

    def failure(self, reply_to: ReplyTo, failure: Failure) -> bytes:
        """Encode an error reply.

        The reply has no body, since the client would take one for success. The request's user
        context is released by a later successful reply.
        """
        if reply_to.context:
            self._unreleased.append(reply_to.context)
        status = pb.Status(code=failure.code, message=failure.message)
        if failure.code == Code.DATA_LOSS:
            status.payload[_PLACEMENT_DATA_LOSS] = b""
        metadata = pb.Response.Metadata(op_id=reply_to.id, status=status)
        return pb.Response(response_metadata=metadata).SerializeToString()
