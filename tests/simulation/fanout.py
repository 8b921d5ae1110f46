"""A real forwarder, between links that deliver in order but at any time."""

import functools

from byways.protocol import bulk, fanout
from byways.protocol.messages import encode, encode_list, parts_of
from byways.worker.fanout.forwarder import Forwarder
from simulation.worker import Link


class _MemberLink:
    def __init__(self, member, decode, take):
        self._member, self._decode, self._take = member, decode, take

    def send_encoded(self, encoded, payload=b""):
        message, member = self._decode(encode_list(encoded))[0], self._member
        member.world.post(self, member.worker, self._take, message, bytes(payload))


class ForwarderWire:
    """The proxy's links to a forwarder, and the forwarder's to its members' active leases."""

    def __init__(self, members):
        self._own, self._world, self.fanout_group = members[0], members[0].world, None
        self._forwarder = self._own.forwarder = Forwarder(
            [
                _MemberLink(each, fanout.decode_to_member, each._follow_forwarder)
                for each in members
            ],
            [_MemberLink(each, bulk.decode_bulk, each.take) for each in members],
            self._tell,
        )
        self._everyone = (1 << len(members)) - 1
        for index, member in enumerate(members):
            member._to_forwarder = Link(functools.partial(self._answer, index, member))

    @property
    def congested(self):
        return len(self._world.links.get((self, "bulk"), ())) > 1

    def instruct(self, encoded, payload=b""):
        for message in fanout.decode_to_forwarder(encode_list(encoded)):
            if isinstance(message, fanout.Pass):
                masks = {mask for mask, _ in message.lists}
                self._world.seen["instructions for some members"] += masks != {self._everyone}
            self._post("down", self._forwarder.hear, message, b"".join(parts_of(payload)))

    def carry(self, message, payload=b""):
        self._world.seen["spread chunk"] += 1
        (spread,) = fanout.decode_spread(encode_list([encode(message)]))
        self._post("bulk", self._forwarder.spread, spread, b"".join(parts_of(payload)))

    def _post(self, link, action, *arguments):
        def act():
            if not self._own.ended.is_set():
                action(*arguments)

        self._world.post((self, link), self._own.worker, act)

    def _answer(self, index, member, *answers):
        if not member.ended.is_set():
            self._post(index, self._forwarder.hear_member, index, answers)

    def _tell(self, *answers):
        for answer in answers:
            self._world.seen["early failure" if answer.member is None else "gathered answer"] += 1
            self._world.post(
                (self, "up"), None, self._world.proxy.hear_forwarder, self.fanout_group, answer
            )
