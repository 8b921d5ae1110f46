"""Streams lose and repeat nothing, wherever their connections are cut."""

import asyncio
import contextlib
import random
import socket
import struct
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import uvloop

from byways.base.address import Address
from byways.base.errors import LinkError
from byways.protocol import bulk
from byways.protocol.membership import WorkerInfo
from byways.protocol.messages import encode
from byways.proxy.io.wires import WorkerWire
from byways.transport import aio_stream, blocking_stream
from byways.transport.aio_handshake import Opening
from byways.transport.blocking import Link
from byways.transport.secret import LINK_VERSION, HandshakeError
from byways.transport.stream import (
    NOTE,
    OVERDUE_BYTES,
    RIDE_ALONG_BYTES,
    EndedError,
    ResumableStream,
)
from support import wait_until

SECRET = b"a secret of some length"


def chunk(number):
    return bulk.Chunk(0, number, 0, 0)


class Pipe:
    """Stands for a transport, and holds what is under way."""

    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += data

    def writelines(self, parts):
        self.data += b"".join(parts)

    def __getattr__(self, name):
        return lambda *_: None


def opened(transport):
    (opening := Opening()).connection_made(transport)
    return opening


@pytest.mark.parametrize("seed", range(20))
def test_cuts_at_random_bytes(seed):
    rng = random.Random(seed)

    async def run():
        ends = [aio_stream.StreamLink(bulk.decode_bulk) for _ in range(2)]
        sent, heard, pipes = ([], []), ([], []), []
        for end, to in zip(ends, heard, strict=True):
            end.on_messages = lambda messages, data, to=to: to.append((messages, bytes(data)))

        def connect():
            pipes[:] = Pipe(), Pipe()
            for side in range(2):
                ends[side].take_over(opened(pipes[side]), ends[1 - side].stream.received)

        def deliver(side, size):
            data, end = pipes[side].data, ends[1 - side]
            while size := min(size, len(data)):
                buffer = end.get_buffer(size)
                step = min(size, len(buffer))
                buffer[:step] = data[:step]
                del data[:step]
                end.buffer_updated(step)
                size -= step

        def send(side):
            messages = [chunk(len(sent[side]))] * rng.randint(1, 3)
            data = rng.randbytes(rng.choice([0, 0, 1, 5000, 70_000]))
            cut = rng.randint(0, len(data))
            ends[side].send(*messages, payload=[data[:cut], memoryview(data)[cut:]])
            sent[side].append((messages, data))

        connect()
        cuts_in_flight = 0
        for _ in range(600):
            side, roll = rng.randrange(2), rng.random()
            if roll < 0.3:
                send(side)
            elif roll < 0.9:
                deliver(side, rng.choice([1, 7, 30, 4000, 200_000]))
            else:
                cuts_in_flight += any(pipe.data for pipe in pipes)
                for end in ends:
                    end.connection_lost(None)
                send(side)
                connect()
        for side in (0, 1, 0, 1):
            send(side)
            deliver(side, 1 << 30)
        assert (heard[1], heard[0]) == sent
        assert cuts_in_flight > 10
        assert ends[0].stream.retained < 2 * RIDE_ALONG_BYTES + 70_000

    asyncio.run(run())


def test_a_payload_is_kept_as_it_is_and_only_until_it_is_acknowledged():
    sender, receiver, array = ResumableStream(), ResumableStream(), np.zeros(1 << 20, np.uint8)
    alive = weakref.ref(array)
    head, part = sender.send([encode(chunk(0))], array.data)
    assert part.obj is array
    receiver.received += len(head) + len(part)
    del array, part
    assert alive() is not None
    (reply,) = receiver.send([encode(bulk.Sync())])
    sender.hear(reply[: NOTE.size])
    assert (alive(), sender.retained) == (None, 0)


@pytest.mark.parametrize(("size", "at_once"), [(20_000, False), ((1 << 20) + 1, True)])
def test_a_fetched_shard_is_let_go_even_if_its_last_chunk_is_tiny(size, at_once):
    async def run():
        wire = WorkerWire(WorkerInfo("", 0, 0, None, Address("", 0), "", 0), SECRET, 1)
        wire.bulk.take_over(opened(pipe := Pipe()))
        worker, array = ResumableStream(), np.zeros(size, np.uint8)
        alive, last = weakref.ref(array), bulk.Chunk(0, 0, size - 1, size)
        wire.bulk.stream.received += sum(map(len, worker.send([encode(last)], array.data[-1:])))
        del array
        wire.note_arrival(last, 1, shared=False)
        assert (bool(pipe.data), alive() is None) == (at_once, False)
        wire.settle()
        worker.hear(pipe.data[: NOTE.size])
        assert alive() is None
        pipe.data.clear()
        wire.settle()
        assert not pipe.data

    asyncio.run(run())


def test_a_position_that_cannot_be_right_is_refused():
    stream = ResumableStream()
    (head,) = stream.send([encode(chunk(0))])
    assert stream.resume(len(head)) == []
    for position in (len(head) - 1, len(head) + 1):
        with pytest.raises(LinkError):
            stream.resume(position)


@contextlib.contextmanager
def serving(handle):
    """Calls `handle` with each connection, in a thread. Yields the address."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(16) as pool:

        def guarded(sock):
            with contextlib.suppress(OSError):
                handle(sock)

        def accept():
            with contextlib.suppress(OSError):
                while True:
                    jobs.append(pool.submit(guarded, listener.accept()[0]))

        jobs = []
        jobs.append(pool.submit(accept))
        try:
            yield Address.of(listener)
        finally:
            listener.shutdown(socket.SHUT_RDWR)
    for job in jobs:
        job.result()


@contextlib.contextmanager
def echoing(patience=5):
    """Yields the address, and a list of the open links."""
    accepted, links = blocking_stream.AcceptedLinks(SECRET), []

    def echo(sock):
        if link := accepted.accept(sock):
            links.append(link)
            link.patience = patience
            try:
                while True:
                    messages = link.receive(bulk.decode_bulk)
                    link.read_into(data := memoryview(bytearray(link.payload_size)))
                    link.send(*messages, payload=data)
            finally:
                link.close()
                links.remove(link)

    with serving(echo) as address:
        try:
            yield address, links
        finally:
            for link in links.copy():
                link.interrupt()


@contextlib.contextmanager
def cutting(target, rng):
    """A forwarder that resets each connection at a random byte, in its opening or after it."""
    cuts = []

    def forward(near):
        with near, socket.create_connection(target) as far:
            for sock in (near, far):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

            def pump(source, sink):
                left = rng.randrange(rng.choice([150, 5000, 400_000, 400_000]))
                with contextlib.suppress(OSError):
                    while left and (data := source.recv(min(left, 1 << 16))):
                        sink.sendall(data)
                        left -= len(data)
                cuts.extend([1] * (not left))
                for sock in (near, far):
                    with contextlib.suppress(OSError):
                        sock.shutdown(socket.SHUT_RD)  # Tells only the other pump.

            back = threading.Thread(target=pump, args=(far, near))
            back.start()
            pump(near, far)
            back.join()

    with serving(forward) as address:
        yield address, cuts


def payloads(rng):
    return [rng.randbytes(rng.choice([0, 3, 5000, 150_000])) for _ in range(60)]


@pytest.mark.parametrize("seed", range(3))
def test_threads_at_both_ends_of_real_sockets(seed):
    rng = random.Random(seed)
    with echoing() as (target, _), cutting(target, rng) as (address, cuts):
        link = blocking_stream.DialedLink(address, SECRET, 60)
        with contextlib.closing(link):
            for number, data in enumerate(payloads(rng)):
                link.send(chunk(number), payload=data)
                assert link.receive(bulk.decode_bulk) == [chunk(number)]
                assert link.read(link.payload_size) == data
    assert len(cuts) > 5


@pytest.mark.parametrize("seed", range(3))
def test_an_event_loop_at_one_end_of_real_sockets(seed):
    rng = random.Random(seed)

    async def run(address):
        link, heard = aio_stream.DialedLink(address, SECRET, bulk.decode_bulk, 60), asyncio.Queue()
        link.on_messages = lambda messages, data: heard.put_nowait((messages, bytes(data)))
        await link.open()
        async with asyncio.TaskGroup() as tasks:
            keeper, sent = tasks.create_task(link.keep()), payloads(rng)
            for number, data in enumerate(sent):
                link.send(chunk(number), payload=data)
            for number, data in enumerate(sent):
                assert await heard.get() == ([chunk(number)], data)
            assert link.stream.owed < OVERDUE_BYTES
            keeper.cancel()

    with echoing() as (target, _), cutting(target, rng) as (address, cuts):
        uvloop.run(run(address))
    assert len(cuts) > 5


def test_each_end_learns_that_the_other_has_ended_the_stream():
    with echoing(patience=None) as (address, links):
        with contextlib.closing(blocking_stream.DialedLink(address, SECRET, 60)):
            wait_until(lambda: links, "the link to be accepted")
        wait_until(lambda: not links, "the listener to let go")
        with contextlib.closing(blocking_stream.DialedLink(address, SECRET, 60)) as link:
            wait_until(lambda: links, "the link to be accepted")[0].interrupt()
            with pytest.raises(EndedError):
                link.receive(bulk.decode_bulk)


def test_a_listener_gives_up_on_a_dialer_that_stays_away():
    with (
        echoing(patience=0.25) as (address, links),
        contextlib.closing(blocking_stream.DialedLink(address, SECRET, 60)) as link,
    ):
        wait_until(lambda: links, "the link to be accepted")
        link.socket.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: not links, "the listener to give up")


def test_the_last_link_version_is_refused_by_name():
    def greet(sock):
        with sock:
            sock.sendall(b"BYWAYS\0\2" + bytes(32))
            while sock.recv(100):
                pass

    complaint = f"link version 2 and this process {LINK_VERSION}"
    with serving(greet) as address:
        for dial in (Link.dial, blocking_stream.DialedLink):
            with pytest.raises(HandshakeError, match=complaint):
                dial(address, SECRET, 60)
