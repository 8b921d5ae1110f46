"""A client that makes random requests, and knows what it may be told."""

import dataclasses
import itertools
import re

import numpy as np

from byways.base.errors import Code
from byways.ifrt import ifrt_pb2 as pb
from byways.proxy.core.cluster.fleet import State
from simulation.devices import ALONE, MODULUS
from simulation.world import LARGE
from wire_client import upload_request

UNCOUNTED = ("init_response", "delete_array_response")
_PIECE = 3000
_LOSS_WORDS = re.compile("DATA_LOSS|INTERNAL|NOT_FOUND|DEADLINE_EXCEEDED")


@dataclasses.dataclass
class Array:
    devices: tuple[int, ...]
    value: np.ndarray
    """On each of the devices."""
    exposure: set[tuple[int, int]]
    """For this array and each that it was made from: its slices, and when it was asked for."""
    at_risk: bool
    """Whether it was asked for on a slice that was lost at the time, or from such an array."""
    doomed: bool
    """The same, and the proxy took the request at once."""
    broken: bool = False
    computed: bool = False
    """Whether an XLA program made it, or an array that it was made from."""
    was_ready: bool = False
    cancellable: bool = False
    """Whether an interrupt came while it, or an array that it was made from, was being computed."""


def compile_request(devices, words):
    build = {"num_replicas": 1, "num_partitions": len(devices)}
    columns = [{"replica_device_ids": [device]} for device in devices]
    build["device_assignment"] = {"computation_devices": columns}
    options = pb.XlaCompileOptions(compile_options={"executable_build_options": build})
    return {
        "program": {"type_name": "xla::ifrt::XlaProgram", "data": words},
        "compile_options": {"data": options.SerializeToString()},
    }


class Store:
    """An upload's RPC."""

    holding = choked = False

    def __init__(self, client, handle, data):
        self._client, self._session, self._upload = client, client.session, None
        for at in range(0, len(data), _PIECE):
            client.world.post(self, self, self._add, handle, len(data), data[at : at + _PIECE])

    @property
    def frozen(self):
        return self.holding or self.choked or (self._client.frozen and not self._session.closed)

    def release(self):
        self.holding = False

    def choke(self, choked):
        self.choked = choked

    def _add(self, handle, size, piece):
        if self._session.id in self._client.world.proxy.by_id:
            self._upload = self._upload or self._session.uploads.open(handle, size, self)
            self._session.uploads.add(self._upload, piece)


class Lookup:
    """A fetch's RPC."""

    backlog = 0

    def __init__(self, client, handle, array):
        self._client, self._handle, self._array, self._data = client, handle, array, b""

    def on_drain(self):
        pass

    def send_chunk(self, data):
        data = bytes(data)
        self.backlog += len(data)
        self._client.world.post(self, self._client, self._take, data)

    def finish(self, failure=None):
        self._client.world.post(self, self._client, self._end, failure)

    def _take(self, data):
        self._data += data
        self.backlog -= len(data)
        if not self.backlog:
            self.on_drain()

    def _end(self, failure):
        client = self._client
        if not client.session.closed:
            del client.pending[self._handle]
            client.session.downloads.delete(self._handle)
            client.judge(self._array, failure or pb.Status())
            assert failure or self._data == self._array.value.tobytes(), "a value is wrong"


class Client:
    holding = frozen = False

    def __init__(self, world):
        self.world, self.rng = world, world.rng
        self.session = world.proxy.open(self, "simulated:1")
        self.arrays, self.executables, self.pending = {}, {}, {}
        self.history = []
        """Every array that the client has asked for."""
        self.numbers, self.sequence = itertools.count(1), itertools.count()
        self._call(init_request={})
        count = len(world.topology.devices)
        sizes = [self.rng.randint(1, min(count, 4)) for _ in range(3)]
        self.places = [tuple(self.rng.sample(range(count), size)) for size in sizes]

    def send(self, *messages):
        for response in map(pb.Response.FromString, messages):
            metadata = response.response_metadata
            if not (metadata.status.code or response.WhichOneof("response") in UNCOUNTED):
                assert metadata.seq_num == next(self.sequence)
            self.pending.pop(metadata.op_id)(response)

    def release(self):
        self.holding = False

    def attach(self):
        pass

    finish_work = attach

    def finish(self, failure=None):
        assert failure is None, failure

    def _call(self, then=None, **request):
        def succeeded(response):
            assert not response.response_metadata.status.code, "an error came before a wait"

        op = next(self.numbers)
        self.pending[op] = then or succeeded
        self.world.note_leniency()
        self.session.receive(
            pb.Request(request_metadata={"op_id": op}, **request).SerializeToString()
        )
        self.world.seen["held back"] += self.holding
        self.world.seen["held order"] += bool(self.session.log.held)

    def _new(self, devices, value, source=None):
        world, handle = self.world, next(self.numbers)
        mask = world.proxy.device_lists.of(devices).mask
        at_risk = bool(mask & world.proxy.fleet.lost_mask)
        doomed = at_risk and not (self.holding or self.session.held_back)
        array = Array(devices, value, {(mask, len(world.losses))}, at_risk, doomed)
        if source is not None:
            array.exposure |= source.exposure
            array.at_risk |= source.at_risk
            array.doomed |= source.doomed
            array.broken = source.broken
            array.computed = source.computed and not source.was_ready
            array.cancellable = source.cancellable
        self.arrays[handle] = array
        self.history.append(array)
        return handle

    def act(self):
        if not self.arrays or self.rng.random() < 0.15:
            return self._upload()
        actions = [self._execute] * 10 + [self._copy] * 4 + [self._flood, self._wander]
        actions += [self.wait, self.fetch, self.delete] * 2
        self.rng.choice(actions)(self.rng.choice(list(self.arrays)[-4:]))

    def _upload(self):
        start = self.rng.randrange(MODULUS)
        value = np.int32(start)
        if self.rng.random() < 0.3:
            value = np.arange(start, start + LARGE, dtype=np.int32)
        devices = self.rng.choice(self.places)
        handle = self._new(devices, value)
        Store(self, handle, value.tobytes())
        self._call(make_array_from_host_buffer_request=upload_request(handle, value, devices))

    def _compile(self, devices, words):
        """The executable's handle, or None while the client is held back."""
        key = devices, words

        def compiled(response):
            self.executables[key] = response.compile_response.loaded_executable_handle

        if key not in self.executables:
            self.executables[key] = None
            self._call(compiled, compile_request=compile_request(devices, words))
            self.session.send_replies()
        return self.executables[key]

    def _execute(self, handle, kind=None):
        source = self.arrays[handle]
        collective, donate = kind or (self.rng.random() < 0.6 for _ in "ab")
        words = b"collective " * collective + b"donate " * donate + b"large" * source.value.ndim
        words += b" impure" * (kind is None and self.rng.random() < 0.05)
        if (executable := self._compile(source.devices, words)) is None:
            return handle
        step = source.value * len(source.devices) if collective else 1
        result = self._new(source.devices, (source.value + step) % MODULUS, source)
        self.arrays[result].computed = True
        if collective and self.rng.random() < 0.08:
            self.arrays[result].broken = True
            self.world.broken.add((self.session.number, result))
        if donate:
            del self.arrays[handle]
        self._call(
            loaded_executable_execute_request={
                "loaded_executable_handle": executable,
                "args_handles": [handle],
                "result_array_handle": [result],
            }
        )
        return result

    def _flood(self, handle):
        for _ in range(self.rng.choice([4, 16])):
            handle = self._execute(handle, kind=(False, True))

    def _wander(self, handle):
        for _ in range(4):
            handle = self._execute(self._copy(handle))

    def _copy(self, handle):
        source, count = self.arrays[handle], len(self.world.topology.devices)
        devices = tuple(self.rng.sample(range(count), len(source.devices)))
        result = self._new(devices, source.value, source)
        request = {"array_handles": [handle], "device_ids": devices, "result_handles": [result]}
        self._call(copy_arrays_request=request)
        return result

    def delete(self, handle):
        del self.arrays[handle]
        self._call(delete_array_request={"array_handle": [handle]})

    def judge(self, array, status):
        world = self.world
        world.seen[Code(status.code)] += 1
        if status.code == Code.DATA_LOSS:
            world.check_loss(array, status.message)
        elif status.code == Code.CANCELLED:
            assert array.cancellable, f"an array was cancelled for no interrupt: {status.message}"
        elif status.code == Code.RESOURCE_EXHAUSTED:
            short = "ulimit -n" in status.message and world.seen["no descriptors"]
            full = "TMPDIR" in status.message and world.disk.written > world.disk.capacity
            assert short or full, f"an error is not due: {status.message}"
            world.seen["full disk"] += bool(full)
        elif status.code:
            due = array.broken and ALONE.partition(" ")[2] in status.message
            assert due, f"an error is not due: {status.message}"
            assert not _LOSS_WORDS.search(status.message), "an error passes for a lost slice"
        else:
            assert not array.broken and not array.doomed, "an error was swallowed"

    def wait(self, handle):
        def answered(response):
            self.judge(array, response.response_metadata.status)
            if not response.response_metadata.status.code:
                array.was_ready, array.cancellable = True, False
                # Without repair, only the loss of its own slices could take it now. While a slice
                # is awaited, though, the answer may have come from a safe copy.
                if whole:
                    mask = self.world.proxy.device_lists.of(array.devices).mask
                    array.exposure, array.at_risk = {(mask, asked_at)}, False

        array, asked_at = self.arrays[handle], len(self.world.losses)
        whole = not self.world.proxy.fleet.count(State.WAITING)
        self._call(answered, check_value_ready_request={"value_handles": [handle]})

    def fetch(self, handle):
        array, shard, buffer = self.arrays[handle], next(self.numbers), next(self.numbers)

        def answered(response):
            if response.response_metadata.status.code:
                self.judge(array, response.response_metadata.status)
            else:
                self.pending[buffer] = None
                self.session.downloads.look_up(buffer, Lookup(self, buffer, array))

        self._call(fully_replicated_shard_request={"array_handle": handle, "result_handle": shard})
        request = {"array_handle": shard, "host_buffer_handle": buffer}
        self._call(answered, copy_to_host_buffer_request=request)
        self._call(delete_array_request={"array_handle": [shard]})
