"""The replies to one client's requests, and the futures that the client checks."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from google.protobuf.message import Message as Proto

from byways.base.errors import Failure, refusal
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.replies import Replies, ReplyTo
from byways.proxy.core.ops.ops import Waiter

FIRST_SERVER_HANDLE = 1 << 48
# The handles of two futures that are always complete. The client checks the first after a batch of
# deletions.
DELETION_FUTURE = FIRST_SERVER_HANDLE
READY_FUTURE = FIRST_SERVER_HANDLE + 1
BURST = 8


@dataclass(slots=True)
class _Future:
    done: bool = False
    failure: Failure | None = None
    check: ReplyTo | None = None


class ReplyQueue:
    """One client's unsent replies, and the futures through which it learns how ops ended."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.awaited: list[bytes] = []
        """Replies that the client waits for."""
        self.unawaited: list[ReplyTo | bytes] = []
        self.handles = itertools.count(READY_FUTURE + 1)
        self._wake = wake
        self._replies = Replies()
        self._just_replied = False
        self._futures: dict[int, _Future] = {}

    def acknowledge(self, reply_to: ReplyTo) -> None:
        """Queue a reply of success that may leave later, since the client does not wait for it."""
        self.unawaited.append(reply_to)

    def acknowledge_batched(self, reply_to: ReplyTo, body: bytes = b"") -> None:
        self.unawaited.append(self._replies.uncounted(reply_to, body))

    def reply(self, reply_to: ReplyTo, answer: Proto | bytes | Failure | None = None) -> None:
        if isinstance(answer, Failure):
            self.awaited.append(self._replies.failure(reply_to, answer))
        else:
            body = answer.SerializeToString() if isinstance(answer, Proto) else answer or b""
            self.awaited.append(self._replies.success(reply_to, body))
        self._wake()

    def greet(self, reply_to: ReplyTo, response: pb.InitResponse) -> None:
        self.awaited.append(self._replies.initial(reply_to, response.SerializeToString()))
        self._wake()

    def take(self, timely: bool) -> list[bytes]:
        """Returns the replies for one write. `timely` is True on a timer, every few milliseconds.

        The stock client starts a thread for each reply that finds its other threads busy, and never
        ends one. So the replies that it does not wait for are spread over time, at a rate that
        grows with their number.
        """
        replies, self.awaited = self.awaited, []
        if (count := len(self.unawaited)) > BURST:
            count = max(BURST, count // 16) if timely else 0
        elif timely and self._just_replied:  # An awaited reply may soon take them along.
            count = 0
        self._just_replied = bool(replies)
        success = self._replies.success
        replies += [
            success(reply_to) if isinstance(reply_to, ReplyTo) else reply_to
            for reply_to in self.unawaited[:count]
        ]
        del self.unawaited[:count]
        return replies

    def promise(self, handle: int) -> None:
        """Register an unfinished future under `handle`. The client may ask for its outcome once."""
        self._futures[handle] = _Future()

    def settle(self, waiter: Waiter, outcome: object) -> None:
        """Tell `waiter` how its op ended. Any outcome but a `Failure` is a success."""
        failure = outcome if isinstance(outcome, Failure) else None
        if isinstance(waiter, ReplyTo):
            self.reply(waiter, failure)
        elif waiter is not None and (future := self._futures.get(waiter)) and not future.done:
            future.done, future.failure = True, failure
            if future.check is not None:
                del self._futures[waiter]
                self.reply(future.check, failure)
            else:
                self._wake()

    def outcome(self, handle: int) -> tuple[bool, Failure | None]:
        """Returns whether a future that the proxy itself waits for is done, and its failure."""
        return self._futures[handle].done, self._futures[handle].failure

    def forget(self, handle: int) -> None:
        del self._futures[handle]

    def check_future(self, reply_to: ReplyTo, request: pb.CheckFutureRequest) -> None:
        if request.future_handle == DELETION_FUTURE:
            self.acknowledge_batched(reply_to)
        elif request.future_handle == READY_FUTURE:
            self.acknowledge(reply_to)
        else:
            self._check(reply_to, request.future_handle)

    def check_execution(self, reply_to: ReplyTo, request: pb.ExecuteResultRequest) -> None:
        self._check(reply_to, request.result_status_handle)

    def _check(self, reply_to: ReplyTo, handle: int) -> None:
        future = self._futures.get(handle)
        if future is None or future.check is not None:
            raise refusal(f"this client has no future with handle {handle}")
        if future.done:
            del self._futures[handle]
            self.reply(reply_to, future.failure)
        else:
            future.check = reply_to
