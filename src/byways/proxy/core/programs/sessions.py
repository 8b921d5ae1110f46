"""Built-in programs behind `byways.publish`, `byways.lookup` and related functions.

A program returns data to the client in its fingerprint, the only field that Python can read.
"""

import functools

import msgspec

from byways.base.errors import refusal
from byways.ifrt import builtin_programs as requests
from byways.proxy.core.ops.ops import Waiter
from byways.proxy.core.programs.builtin import NO_DONATION, Builtin, output_of
from byways.proxy.core.services.published import Holder, Published


class Answered(Builtin):
    """A program that is never run: loading it did the work, and its fingerprint is the answer."""

    name = "answer"

    def __init__(self, session: Holder, answer: object = None) -> None:
        super().__init__(session.table, session.log, ())
        self.fingerprint = msgspec.json.encode(answer)

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        raise refusal("this program is not for running")


class Offering(Builtin):
    """The first step of `byways.publish`: a built-in program that notes its arguments' handles.

    A later `Publishing` program takes no arguments, and finds its arrays in these notes.
    """

    name = "offer"
    metadata = NO_DONATION

    def __init__(
        self, session: Holder, offers: dict[int, list[int]], number: int, request: requests.Offer
    ) -> None:
        super().__init__(session.table, session.log, tuple(request.devices))
        self._offers, self._number = offers, number
        self.fingerprint = msgspec.json.encode(number)

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        self._offers[self._number] = arguments
        self._report(waiter, {})

    def unload(self) -> None:
        self._offers.pop(self._number, None)


class Publishing(Builtin):
    """The built-in program that publishes arrays under a name, once `Offering` has noted them."""

    name = "publish"
    metadata = NO_DONATION

    def __init__(
        self,
        session: Holder,
        published: Published,
        offers: dict[int, list[int]],
        request: requests.Publish,
    ) -> None:
        super().__init__(session.table, session.log, ())
        try:
            self._arrays = [offers[number][index] for number, index in request.leaves]
        except LookupError:
            raise refusal("publish names an array that was not offered") from None
        if len(self._arrays) != len(request.shardings):
            raise refusal("publish takes a sharding for each array")
        self._session, self._published, self._request = session, published, request

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        session, request, arrays = self._session, self._request, self._arrays
        for handle, sharding in zip(arrays, request.shardings, strict=True):
            requests.Devices(self._table.get(handle).device_list.devices).sharding(sharding)
        then = functools.partial(session.reply_queue.settle, waiter)
        self._published.publish(
            request.name, session, arrays, request.description, request.shardings, then
        )


class LookingUp(Builtin):
    """Returns the arrays that were published under a name when this program was loaded."""

    name = "lookup"
    metadata = NO_DONATION

    def __init__(self, session: Holder, published: Published, request: requests.Lookup) -> None:
        super().__init__(session.table, session.log, ())
        arrays = published.arrays_of(request.name)
        self._session, self._published = session, published
        self._tree = tree = published.hold(request.name)
        self.fingerprint = tree.description
        self.outputs = list(map(output_of, arrays, tree.op_shardings))

    def run(
        self, arguments: list[int], results: list[int], kept: list[int], waiter: Waiter
    ) -> None:
        then = functools.partial(self._session.reply_queue.settle, waiter)
        self._published.give(self._tree, self._session, results, then)

    def unload(self) -> None:
        self._published.release(self._tree)
