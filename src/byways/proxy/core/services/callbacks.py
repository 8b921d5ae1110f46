"""Passes host callbacks from workers to the client's plugin, and their results back."""

import functools
import itertools
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from byways.base.errors import Code, Failure
from byways.protocol.messages import Buffer, Message
from byways.protocol.plugin import Call, Forget, Return
from byways.proxy.core.cluster.fleet import HostSlot

_NO_PLUGIN = Failure.of(
    Code.FAILED_PRECONDITION,
    "this program has host callbacks, which run only in a client with the Byways plugin. "
    "Install byways beside the client's jax, and leave BYWAYS_PLUGIN unset",
)
_CUT_OFF = Failure.of(
    Code.UNAVAILABLE,
    "a host callback could not run: the client plugin's connection to the proxy has closed. "
    "Restart the client",
)
STALL_SECONDS = 30.0
_STALLED = Failure.of(
    Code.RESOURCE_EXHAUSTED,
    f"a host callback did not return for {STALL_SECONDS:g} s while its client was held back, with "
    "as much work queued as the proxy takes. Wait for a result now and then, or let the callback "
    "return before you queue more",
)


Then = Callable[[Return, Buffer], None]


class PluginLink(Protocol):
    """The channel on which the proxy sends host callbacks to the client's plugin."""

    def send(self, *messages: Message, payload: Buffer = b"") -> None: ...

    def close(self) -> None: ...


class Callbacks:
    """One client's host callbacks that were sent to its plugin, and have not returned yet."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self.link: PluginLink | None = None
        self._absence = _NO_PLUGIN
        self._numbers = itertools.count(1)
        self.pending: dict[int, tuple[HostSlot | None, Then]] = {}
        """Maps each running callback's number to the worker that waits for it, if any, and the
        function that takes its result."""
        self._stalled = 0.0
        self.deliver: Callable[[HostSlot, Return, Buffer], None] = send_answer

    def call(self, host_slot: HostSlot, call: Call, payload: Buffer) -> None:
        self.ask(call, payload, functools.partial(self.deliver, host_slot), host_slot)

    def ask(self, call: Call, payload: Buffer, then: Then, caller: HostSlot | None = None) -> None:
        """Have the client run a host callback, and pass its result to `then`.

        The result carries the same call number as `call`.
        """
        if self.link is None:
            return then(Return(call.call, [], self._absence), b"")
        if self._stalled >= STALL_SECONDS:
            return then(Return(call.call, [], _STALLED), b"")
        number, theirs = next(self._numbers), call.call
        self.pending[number] = caller, lambda answer, data: then(replace(answer, call=theirs), data)
        self.link.send(Call(0, number, call.program, call.index, call.arguments), payload=payload)
        self._wake()  # A pending callback raises the client's backpressure limits.

    def answer(self, answer: Return, payload: Buffer) -> None:
        if answer.call in self.pending:
            _, then = self.pending.pop(answer.call)
            self._stalled = 0.0
            error = answer.error and Failure.of(Code.UNKNOWN, answer.error.message)
            then(Return(0, answer.results, error), payload)

    def forget(self, program: int) -> None:
        if self.link is not None:
            self.link.send(Forget(program))

    def tick(self, elapsed: float, held_back: bool) -> None:
        """Fail all callbacks if none has returned for too long while the client is paused.

        The callback may itself be waiting on a paused request, and only a failure ends that wait.
        """
        stuck = held_back and (self.pending or self._stalled >= STALL_SECONDS)
        self._stalled = self._stalled + elapsed if stuck else 0.0
        if self._stalled >= STALL_SECONDS:
            self.fail_all(_STALLED)

    def waiting_on(self, host_slot: HostSlot) -> bool:
        return any(caller is host_slot for caller, _ in self.pending.values())

    def close(self) -> None:
        """Fail pending and future callbacks, since the plugin's channel or the session ended."""
        link, self.link, self._absence = self.link, None, _CUT_OFF
        if link is not None:
            link.close()
        self.fail_all(_CUT_OFF)

    def fail_all(self, error: Failure) -> None:
        pending, self.pending = self.pending, {}
        for _, then in pending.values():
            then(Return(0, [], error), b"")


def send_answer(host_slot: HostSlot, answer: Return, payload: Buffer = b"") -> None:
    if host_slot.wire is not None:
        host_slot.wire.carry(answer, payload)
