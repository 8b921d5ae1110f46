"""Ops are kept, held, withdrawn and issued again, with workers that only listen."""

import itertools
import random
import types

import msgspec
import numpy as np
import pytest

from byways.base.address import Address
from byways.base.errors import Code, Failure
from byways.base.topology import SliceShape, Topology
from byways.ifrt import ifrt_pb2 as pb
from byways.platforms.remedies import explain
from byways.protocol import instructions as ins
from byways.protocol import membership as mem
from byways.protocol import packs, reports
from byways.protocol.plugin import Call, Return
from byways.protocol.to_worker import ToWorker
from byways.proxy.core.cluster.fleet import State
from byways.proxy.core.control.policy import Policy
from byways.proxy.core.data import downloads
from byways.proxy.core.dispatch import gangs, prefetch, throttle
from byways.proxy.core.ops import fused_loops, ops
from byways.proxy.core.services import callbacks
from offline import offline_proxy
from wire_client import upload_request

SHAPE = SliceShape(1, 4)
PLUGIN = types.SimpleNamespace(send=lambda *_, **__: None)
_decode = msgspec.msgpack.Decoder(ToWorker).decode


class Wire:
    congested = False

    def __init__(self):
        self.heard = []

    def instruct(self, encoded):
        self.heard += map(_decode, encoded)

    def carry(self, message, payload=b""):
        self.heard.append(message)

    def of(self, kind):
        return [message for message in self.heard if type(message) is kind]


class Bench:
    """A proxy with two slices of one host, which has devices 0-3 or 4-7."""

    def __init__(self, min_slices=2):
        self.proxy = offline_proxy(Topology([SHAPE] * 2), Policy(min_slices, elastic_slices=2))
        self.wires = [self.place(index) for index in range(2)]

    def place(self, index):
        worker = mem.WorkerInfo("", index, 0, SHAPE, Address("worker", index), "host", 1)
        self.proxy.availability.place(
            mem.Lease(f"lease {index}", index, (worker,)), [wire := Wire()]
        )
        return wire

    def report(self, index, report):
        self.proxy.hear(self.proxy.fleet.host_slots[index], report)
        self.flush()

    def flush(self):
        self.proxy.flush()
        self.proxy.acknowledge()
        self.proxy.outbox.catch_up()  # What nobody waits for leaves at the second call.


class Client:
    holding, failure = False, None
    hurried = False
    """Whether its requests follow one another with no time in between."""

    def __init__(self, bench):
        self.bench, self.numbers, self.replies = bench, itertools.count(1), {}
        self.session = bench.proxy.open(self, "client:1")
        self.call(init_request={})

    def send(self, *messages):
        self.replies |= {
            r.response_metadata.op_id: r for r in map(pb.Response.FromString, messages)
        }

    def release(self):
        self.holding = False

    def finish(self, failure=None):
        self.failure = failure

    def call(self, **request):
        op_id = next(self.numbers)
        request = pb.Request(request_metadata={"op_id": op_id}, **request)
        self.session.receive(request.SerializeToString())
        self.bench.proxy.flush() if self.hurried else self.bench.flush()
        return op_id

    def code(self, op_id):
        return self.replies[op_id].response_metadata.status.code if op_id in self.replies else None

    def upload(self, devices):
        handle, uploads = next(self.numbers), self.session.uploads
        uploads.add(uploads.open(handle, 4), bytes(4))
        self.call(make_array_from_host_buffer_request=upload_request(handle, np.int32(0), devices))
        return handle

    def compile(self, devices, module=b""):
        columns = [{"replica_device_ids": [device]} for device in devices]
        build = {"num_replicas": 1, "num_partitions": len(devices)}
        build["device_assignment"] = {"computation_devices": columns}
        options = pb.XlaCompileOptions(compile_options={"executable_build_options": build})
        op_id = self.call(
            compile_request={
                "program": {"type_name": "xla::ifrt::XlaProgram", "data": module},
                "compile_options": {"data": options.SerializeToString()},
            }
        )
        return self.replies[op_id].compile_response.loaded_executable_handle

    def run(self, executable, argument):
        result, self.argument = next(self.numbers), argument
        request = {"args_handles": [argument], "result_array_handle": [result]}
        self.call(
            loaded_executable_execute_request=request | {"loaded_executable_handle": executable}
        )
        return result

    def run_on(self, *devices):
        return self.run(self.compile(devices), self.upload(devices))

    def copy(self, source, devices):
        result = next(self.numbers)
        request = {"array_handles": [source], "device_ids": devices, "result_handles": [result]}
        self.call(copy_arrays_request=request)
        return result

    def wait(self, handle):
        return self.call(check_value_ready_request={"value_handles": [handle]})

    def drop(self, *handles):
        self.call(destruct_array_request={"array_handle": handles})


@pytest.fixture
def bench():
    return Bench()


@pytest.fixture
def client(bench):
    return Client(bench)


@pytest.fixture
def crowded(client, monkeypatch):
    """Slice 0 has all the gangs that it may have, and the first is retiring. Gives its result."""
    monkeypatch.setattr(gangs, "MAX_GANGS_PER_HOST", 1)
    monkeypatch.setattr(gangs, "MAX_RETIRING_PER_HOST", 1)
    result = client.run_on(0, 1)
    client.run_on(0, 2)
    return result


def finish_retiring(bench, client, gang):
    bench.report(0, reports.Vote(client.session.number, gang, 0, retiring=True))


def test_an_op_passes_straight_through_and_is_forgotten(bench, client):
    result = client.run_on(0, 4)
    assert [[launch.results for launch in wire.of(ins.Launch)] for wire in bench.wires] == [
        [[result]]
    ] * 2
    assert not client.session.log.held


def test_the_same_ops_can_be_issued_again_to_other_workers(bench, client, monkeypatch):
    kept, log = [], client.session.log
    append = log.append
    monkeypatch.setattr(log, "append", lambda op: (kept.append(op), append(op)))
    source = client.upload((0,))
    moved = client.copy(source, (4,))
    result = client.run(client.compile((4,)), moved)
    assert [(list(o.reads()), list(o.writes())) for o in kept] == [
        ([], [source]),
        ([source], [moved]),
        ([moved], [result]),
    ]
    redo = kept[1:]
    bench.proxy.availability.lose(1, "of a test")
    replacement = bench.place(1)
    for op in redo:
        append(op)
    bench.flush()
    kinds = [type(m) for m in replacement.heard if isinstance(m, ins.Scoped)]
    assert kinds == [ins.Assemble, ins.Form, ins.Deliver, ins.Load, ins.Launch]
    host_slot = bench.proxy.fleet.host_slots[1].number
    assert (
        bench.wires[0].of(ins.Send)[-1].host_slot
        == host_slot
        != bench.wires[0].of(ins.Send)[0].host_slot
    )
    assert replacement.of(ins.Launch)[0].results == [result]


def test_a_run_waits_for_room_for_its_gang_and_only_looks_and_copies_overtake_it(
    bench, client, crowded
):
    wire = bench.wires[0]
    held = client.run_on(0, 3)
    client.wait(held)
    client.wait(crowded)
    client.drop(crowded)
    assert [type(o) for o in client.session.log.held.values()] == [
        ops.Run,
        ops.Await,
        ops.Free,
    ]
    copied = client.copy(client.upload((0,)), (1,))
    assert len(wire.of(ins.Form)) == 2 and wire.of(ins.Assemble)[-1].handle == copied
    assert [wait.handles for wait in wire.of(ins.Await)] == [[crowded]]
    finish_retiring(bench, client, wire.of(ins.Form)[0].gang)
    assert not client.session.log.held
    assert [type(m) for m in wire.heard[-3:]] == [ins.Launch, ins.Await, ins.Free]


def test_held_ops_are_bounded(bench, client, crowded):
    program, x = client.compile((0, 3)), client.upload((0, 3))
    for _ in range(300):
        x = client.run(program, x)
    assert client.holding and len(client.session.log.held) < 200
    finish_retiring(bench, client, bench.wires[0].of(ins.Form)[0].gang)
    assert not client.holding and bench.wires[0].of(ins.Launch)[-1].results == [x]


def test_a_host_that_fails_quickly_does_not_let_a_slower_ones_queue_grow(bench, client):
    program, x = client.compile((0, 4)), client.upload((0, 4))
    for _ in range(throttle.MARK):
        x = client.run(program, x)
    (query,) = [launch.query for launch in bench.wires[0].of(ins.Launch) if launch.query]
    failed = reports.Done(query, Failure.of(Code.UNKNOWN, "it failed"))
    bench.report(0, failed)
    assert client.session.throttle.units == throttle.MARK
    bench.report(1, failed)
    assert client.session.throttle.units == 0


def test_a_loss_fails_the_held_ops_that_depend_on_it_and_no_others(bench, client, crowded):
    donated = client.upload((0, 4))
    doomed = client.run(client.compile((0, 4), b"donate"), donated)
    derived = client.copy(client.copy(doomed, (1, 2)), (2, 1))
    waiting, bystander = client.wait(derived), client.run_on(1)
    assert client.code(waiting) is None
    bench.proxy.availability.lose(1, "of a test")
    bench.flush()
    assert client.code(waiting) == client.code(client.wait(derived)) == Code.DATA_LOSS
    wire = bench.wires[0]
    assert wire.of(ins.Launch)[-1].results == [bystander]
    assert derived not in [assemble.handle for assemble in wire.of(ins.Assemble)]
    assert [donated] in [free.handles for free in wire.of(ins.Free)]


def test_gangs_retire_when_a_host_runs_short(bench, client):
    other = Client(bench)
    client.run_on(0, 1), other.run_on(0, 2), other.run_on(4, 5)
    scope = client.session.number, bench.wires[0].of(ins.Form)[0].gang, 0
    bench.report(0, reports.Vote(*scope, Failure.of(Code.RESOURCE_EXHAUSTED, "a disk is full")))
    assert not bench.wires[0].of(ins.Retire)
    bench.report(0, reports.Vote(*scope, explain(OSError(24, "Too many open files"), "forming")))
    assert [len(wire.of(ins.Retire)) for wire in bench.wires] == [2, 0]


def test_an_idle_gang_retires_once_no_array_would_keep_it(bench, client):
    program, argument = client.compile((0, 1)), client.upload((0, 1))
    result = client.run(program, argument)

    def idle():
        for _ in range(int(gangs.IDLE_SECONDS) + 2):
            bench.proxy.tick(1.0)
        bench.flush()
        return len(bench.wires[0].of(ins.Retire))

    assert idle() == 0
    client.drop(argument, result)
    assert idle() == 1


def test_a_pending_callback_raises_the_limit_and_fails_if_that_is_reached(
    bench, client, monkeypatch
):
    monkeypatch.setattr(throttle, "LIMIT", 8)
    monkeypatch.setattr(throttle, "MARK", 2)
    monkeypatch.setattr(
        fused_loops, "_can_fuse", lambda _: False
    )  # As for a program that calls back.
    session, wire = client.session, bench.wires[0]
    session.callbacks.link = PLUGIN
    program, x = client.compile((0,)), client.upload((0,))
    for _ in range(1000):
        x = client.run(program, x)
    assert len(wire.of(ins.Launch)) == 10
    bench.proxy.hear_call(bench.proxy.fleet.host_slots[0], Call(session.number, 7, 0, 0, []), b"")
    bench.flush()
    assert client.holding and len(wire.of(ins.Launch)) == 8 * throttle.LENIENCE + 2
    bench.proxy.tick(callbacks.STALL_SECONDS - 1)
    assert not wire.of(Return)
    bench.proxy.tick(1)
    (answer,) = wire.of(Return)
    assert (answer.call, answer.error.code) == (7, Code.RESOURCE_EXHAUSTED)
    bench.proxy.tick(1)
    bench.proxy.hear_call(bench.proxy.fleet.host_slots[0], Call(session.number, 8, 0, 0, []), b"")
    assert wire.of(Return)[-1] == Return(8, [], answer.error)


def test_a_callback_cannot_wait_for_ever_behind_held_ops(bench, client, crowded, monkeypatch):
    monkeypatch.setattr(gangs, "_LENIENCE", 1)
    client.session.callbacks.link = PLUGIN
    bench.proxy.hear_call(
        bench.proxy.fleet.host_slots[0], Call(client.session.number, 7, 0, 0, []), b""
    )
    client.run_on(0, 3)
    assert client.session.log.held and not client.session.held_back
    bench.proxy.tick(callbacks.STALL_SECONDS)
    assert bench.wires[0].of(Return)[0].error.code == Code.RESOURCE_EXHAUSTED


def test_fetches_that_are_answered_one_by_one_are_bounded_too(bench, client):
    x, op_ids = client.upload((0,)), []
    for buffer in range(10**6, 10**6 + 2 * downloads.MAX_TOLD):
        request = {"array_handle": x, "host_buffer_handle": buffer}
        op_ids.append(client.call(copy_to_host_buffer_request=request))
        bench.report(0, reports.Fetched(bench.wires[0].of(ins.Fetch)[-1].query, 1 << 20, None))
    assert sum(op_id in client.replies for op_id in op_ids) == downloads.MAX_TOLD


def test_a_client_is_told_of_only_a_few_fetches_at_a_time(bench, client):
    x, count = client.upload((0,)), 3 * downloads.MAX_TOLD
    requests = [{"array_handle": x, "host_buffer_handle": 10**6 + n} for n in range(count)]
    op_ids = [client.call(copy_to_host_buffer_request=request) for request in requests]
    for fetch in bench.wires[0].of(ins.Fetch):
        bench.report(0, reports.Fetched(fetch.query, 4, bytes(4)))
    for deleted in range(count):
        told = sum(op_id in client.replies for op_id in op_ids)
        assert told == min(deleted + downloads.MAX_TOLD, count)
        client.session.downloads.delete(10**6 + deleted)
        bench.flush()


def test_replies_that_nobody_waits_for_are_spread_out_and_delay_no_other(bench, client):
    request = pb.Request(request_metadata={"op_id": 0}, destruct_array_request={})
    for request.request_metadata.op_id in range(1000, 1500):
        client.session.receive(request.SerializeToString())
    before = len(client.replies)
    assert client.code(client.call(check_value_ready_request={})) == Code.OK
    assert len(client.replies) == before + 1 + 500 // 16
    while bench.proxy.acknowledge():
        pass
    assert len(client.replies) == before + 501


def test_an_exception_in_one_clients_work_ends_that_client_alone(bench, client, monkeypatch):
    other = Client(bench)
    waits = [each.wait(each.upload((4,))) for each in (client, other)]
    monkeypatch.setattr(client.session.reply_queue, "settle", lambda *_: 1 / 0)
    bench.proxy.availability.lose(1, "of a test")
    bench.flush()
    assert "ZeroDivisionError" in client.failure.message
    assert other.failure is None and other.code(waits[1]) == Code.DATA_LOSS


def test_a_slice_can_be_given_up_only_if_no_client_would_miss_it(bench, client):
    proxy = bench.proxy
    x = client.upload((0,))
    assert (proxy.availability.uses(0), proxy.availability.uses(1)) == (True, False)
    moved = client.copy(x, (4,))
    client.drop(x)
    assert proxy.availability.uses(0)  # The copy may not have left yet.
    client.drop(moved)
    assert not (proxy.availability.uses(0) or proxy.availability.uses(1))
    proxy.availability.unplace(0)
    waiting = client.wait(client.run_on(0))
    assert proxy.fleet.slices[0].state is State.WAITING and client.code(waiting) is None
    wire = bench.place(0)
    bench.flush()
    bench.report(0, reports.Done(wire.of(ins.Await)[0].query))
    assert client.code(waiting) == Code.OK


def test_work_does_not_wait_for_a_slice_that_was_given_up_if_enough_are_left():
    bench = Bench(min_slices=1)
    bench.proxy.availability.unplace(1)
    client = Client(bench)
    assert client.code(client.wait(client.upload((4,)))) == Code.DATA_LOSS


def replay(wire):
    """What a worker would hold, if each run added 1, and each array that it has read."""
    held, read = {}, []
    for message in wire.heard:
        match message:
            case packs.Fill():
                held[message.handle] = 0
            case ins.Launch(arguments=[argument], results=[result]):
                held[result] = held[argument] + (
                    message.fused_loop.length if message.fused_loop else 1
                )
            case ins.Assemble():
                held[message.handle] = held[message.shards[0][0].handle]
            case ins.Fetch():
                read.append(held[message.handle])
            case ins.Free():
                for handle in message.handles:
                    del held[handle]
    return held, read


@pytest.mark.parametrize("seed", range(8))
def test_joined_runs_and_spared_aliases_leave_every_array_as_it_would_have_been(
    bench, client, seed, monkeypatch
):
    monkeypatch.setattr(prefetch, "_MAX_SHARDS", 0)
    rng, program, x = random.Random(seed), client.compile((0,)), client.upload((0,))
    client.hurried, values, fetched = True, {x: 0}, []
    for _ in range(600):
        last, x = x, client.run(program, x if rng.random() < 0.995 else rng.choice(list(values)))
        values[x] = values[client.argument] + 1
        if rng.random() < 0.95:
            client.drop(last)
            del values[last]
        if (chance := rng.random()) < 0.02:
            bench.flush()
        elif chance < 0.03:
            source, shard = rng.choice(list(values)), next(client.numbers)
            request = {"array_handle": source, "result_handle": shard}
            client.call(fully_replicated_shard_request=request)
            values[shard] = values[source]
            if source != x and rng.random() < 0.5:
                client.drop(source)
                del values[source]
            request = {"array_handle": shard, "host_buffer_handle": 10**6 + shard}
            client.call(copy_to_host_buffer_request=request)
            fetched.append(values[shard])
            if rng.random() < 0.7:
                client.drop(shard)
                del values[shard]
    client.wait(x)
    bench.flush()
    assert replay(bench.wires[0]) == (values, fetched)
    assert any(launch.fused_loop for launch in bench.wires[0].of(ins.Launch))


def test_a_result_is_asked_for_with_its_launch_while_the_client_fetches_each(bench, client):
    program, wire, x = client.compile((0,)), bench.wires[0], client.upload((0,))

    def step(fetches, answer_first=False):
        wire.heard.clear()
        result, buffer = client.run(program, x), next(client.numbers)
        early = wire.of(ins.Fetch)
        if fetches:
            if answer_first:
                bench.report(0, reports.Fetched(early[0].query, 4, b"%4d" % buffer))
            client.call(
                copy_to_host_buffer_request={"array_handle": result, "host_buffer_handle": buffer}
            )
            (asked,) = wire.of(ins.Fetch)
            if not answer_first:
                bench.report(0, reports.Fetched(asked.query, 4, b"%4d" % buffer))
            assert asked.handle == result
            assert client.session.downloads._buffers[buffer] == b"%4d" % buffer
        return len(early)

    assert [step(True), step(True), step(True, answer_first=True)] == [0, 1, 1]
    assert [step(False), step(False), step(True), step(True)] == [1, 0, 0, 1]


def test_a_buffer_that_is_named_after_its_connection_was_cut_off_fails(bench, client):
    uploads, host_slot = client.session.uploads, bench.proxy.fleet.host_slots[0]
    uploads.cut_off(1000, "it has closed")
    transfers = [uploads.name(handle, [host_slot], 4) for handle in (999, 1000)]
    bench.flush()
    assert [failed.transfer for failed in bench.wires[0].of(ins.FailTransfer)] == transfers[1:]


def test_workers_hear_only_of_the_fetch_of_a_shard_that_is_dropped_again(bench, client):
    x, shards = client.upload((0, 1)), [next(client.numbers) for _ in range(2)]
    wire = bench.wires[0]
    wire.heard.clear()
    request = {"array_handle": x, "result_handles": shards}
    client.call(disassemble_into_single_device_arrays_request=request)
    client.call(copy_to_host_buffer_request={"array_handle": shards[1], "host_buffer_handle": 99})
    client.drop(*shards)
    assert [(type(m), m.handle, m.position) for m in wire.heard] == [(ins.Fetch, x, 1)]


@pytest.mark.parametrize("late", [False, True])
def test_a_small_upload_waits_only_a_moment_for_its_bytes(bench, client, late):
    program, wire, uploads = client.compile((0,)), bench.wires[0], client.session.uploads
    client.hurried = True
    client.call(make_array_from_host_buffer_request=upload_request(99, np.int32(0), (0,)))
    client.run(program, 99)
    assert not wire.of(ins.Launch)
    if late:
        bench.flush()
        assert wire.of(ins.Launch)
    uploads.add(uploads.open(99, 4), b"1234")
    bench.proxy.flush()
    if late:
        assert wire.of(ins.Deliver)[-1].data == b"1234"
    else:
        assert wire.of(packs.Fill)[0].shards == [b"1234"] and wire.of(ins.Launch)
