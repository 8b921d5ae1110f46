"""Random programs that can be run again and edited, and a client that runs one and checks it."""

import dataclasses
from collections import Counter

import numpy as np

from byways.base.errors import Code
from byways.protocol import plugin, values
from simulation import effects
from simulation.client import Store, compile_request
from simulation.devices import MODULUS
from simulation.features import FeatureClient, _builtin, _stored
from simulation.world import LARGE
from wire_client import upload_request

PURE = [*["call"] * 8, *["loop", "upload", "copy", "fetch"] * 2, "wait", "delete", "print"]
ALWAYS_RUN = ["callback", "colocated", "restore", "save", "publish", "impure"]
VARIABLES = 4
PAUSE = {}


@dataclasses.dataclass(frozen=True)
class Statement:
    """`target = kind(source)`. `number` decides all else, such as the value of an upload."""

    kind: str
    source: int
    target: int
    number: int


@dataclasses.dataclass
class Script:
    kinds: list[str]
    threads: list[list[Statement]]
    outside: int = 1
    """What callbacks return, colocated functions add, and checkpoints hold."""

    @classmethod
    def random(cls, rng, kinds):
        script = cls(kinds, [[] for _ in range(rng.choice([1, 1, 2]))])
        for thread in script.threads:
            thread += [
                script.statement(rng) for _ in range(rng.randint(8, 40) // len(script.threads))
            ]
        return script

    def statement(self, rng):
        source = rng.choice([0, 0, *range(VARIABLES)])
        target = rng.choice([source, source, rng.randrange(VARIABLES)])
        return Statement(rng.choice(self.kinds), source, target, rng.randrange(1 << 20))

    def edit(self, rng):
        thread = rng.choice(self.threads)
        at = rng.randrange(len(thread))
        match rng.choice(["change", "change", "insert", "remove", "extend", "outside"]):
            case "change":
                thread[at] = dataclasses.replace(thread[at], number=rng.randrange(1 << 20))
            case "insert":
                thread.insert(at, self.statement(rng))
            case "remove" if len(thread) > 1:
                del thread[at]
            case "extend":
                thread += [self.statement(rng) for _ in range(4)]
            case "outside":
                self.outside += 1


class Plugin:
    def __init__(self, client):
        self._client = client

    def send(self, message, payload=b""):
        if isinstance(message, plugin.Call):
            self._client.world.post(self, self._client, self._call, message, bytes(payload))
        else:
            self._client.world.post(
                self, self._client, self._client.callbacks.pop, message.program, 0
            )

    def close(self):
        pass

    def _call(self, call, payload):
        client, (device,) = self._client, values.unpack(call.arguments, payload)
        client.called[call.program, int(device)] += 1
        assert client.called[call.program, int(device)] == 1, "a callback was repeated"
        if not client.is_ending:
            results, data = values.pack([client.callbacks[call.program]], "results")
            answer = plugin.Return(call.call, results)
            client.world.post((self, "up"), None, client.session.callbacks.answer, answer, data)


class ScriptClient(FeatureClient):
    is_ending, error = False, None

    def __init__(self, world, script):
        super().__init__(world)
        self.session.callbacks.link = Plugin(self)
        self.script, self.running, self.calls = script, len(script.threads), 0
        self.callbacks, self.called, self._owed = {}, Counter(), {}
        world.added_by_functions = script.outside
        for thread in script.threads:
            self._advance(self._run_thread(thread))

    @property
    def has_finished(self):
        return not (self.running or self.pending)

    def judge(self, array, status):
        if status.code and not self.is_ending:
            assert "calls that it has skipped" in status.message, f"an error: {status.message}"
            self.error = status.message

    def _call(self, then=None, **request):
        if not self.is_ending:
            super()._call(then, **request)

    def _advance(self, steps, response=None):
        if not self.is_ending:
            super()._advance(steps, response)

    def send(self, *messages):
        if not self.is_ending:
            super().send(*messages)

    def end(self, tidy):
        """A `tidy` program deletes its arrays first, as Python does when it exits."""
        for handle in list(self.arrays) if tidy else ():
            self.delete(handle)
        self.is_ending = True
        self.world.proxy.close(self.session)

    def _new(self, devices, value, source=None):
        handle = super()._new(devices, value, source)
        self._owed[id(self.arrays[handle])] = self._owed.get(id(source), ())
        return handle

    def _run_thread(self, statements):
        names = {}
        for each in statements:
            kind = each.kind if each.source in names or each.kind == "restore" else "upload"
            source = names.get(each.source)
            result = yield from getattr(self, f"_do_{kind}")(source, each.number)
            if source not in self.arrays:
                names.pop(each.source, None)
            if result is not None:
                if each.target in names:
                    self.delete(names[each.target])
                names[each.target] = result
            if self.rng.random() < 0.5:
                yield PAUSE
        for handle in names.values():
            yield from self._do_fetch(handle, 0)
        self.running -= 1

    def _devices(self, number, count):
        total = len(self.world.topology.devices)
        return tuple((number + at) % total for at in range(min(count, total)))

    def _do_upload(self, _, number):
        start, devices = number % 5, self._devices(number >> 4, 1 + (number >> 8) % 3)
        is_large = (number >> 12) % 4 == 0
        value = np.arange(start, start + LARGE, dtype=np.int32) if is_large else np.int32(start)
        handle = self._new(devices, value)
        Store(self, handle, value.tobytes())
        self._call(make_array_from_host_buffer_request=upload_request(handle, value, devices))
        return handle
        yield

    def _load(self, array, words):
        words += b"large" * array.value.ndim
        return (yield {"compile_request": compile_request(array.devices, words)}).compile_response

    def _do_call(self, handle, number, words=b""):
        source, collective, donate = self.arrays[handle], number & 1, number & 2
        words += b"collective " * collective + b"donate " * bool(donate)
        key = source.devices, source.value.ndim, words
        if key not in self.executables:
            self.executables[key] = yield from self._load(source, words)
        step = source.value * len(source.devices) if collective else 1
        result = self._new(source.devices, (source.value + step) % MODULUS, source)
        request = {"args_handles": [handle], "result_array_handle": [result]}
        request["loaded_executable_handle"] = self.executables[key].loaded_executable_handle
        self._call(loaded_executable_execute_request=request)
        self.calls += 1
        if donate:
            del self.arrays[handle]
        if (number >> 2) % 8 == 0 and key in self.executables:
            self._drop(self.executables.pop(key))
        return result

    def _do_loop(self, handle, number):
        for _ in range(3 + number % 9):
            handle = yield from self._do_call(handle, 6)
        return handle

    def _do_impure(self, handle, number):
        return (yield from self._do_call(handle, number, b"impure "))

    def _do_print(self, handle, number, returned=None):
        source = self.arrays[handle]
        loaded = yield from self._load(source, b"callback " + b"printing " * (returned is None))
        program = plugin.program_marked_in(loaded.fingerprint_value)
        self.callbacks[program] = None if returned is None else np.array(returned, np.uint32)
        result = self._new(source.devices, (source.value + 1 + (returned or 0)) % MODULUS, source)
        self._owed[id(self.arrays[result])] += tuple(
            (program, device) for device in range(len(source.devices))
        )
        self.calls += 1
        if number & 1:
            yield from self._make(loaded, [handle], result)
        else:
            self._start(loaded, [handle], [result])
            self._drop(loaded)
        return result

    def _do_callback(self, handle, number):
        return (yield from self._do_print(handle, number, self.script.outside))

    def _do_colocated(self, handle, _):
        source = self.arrays[handle]
        loaded = yield from self._define("add", source, 0)
        result = self._new(source.devices, (source.value + self.script.outside) % MODULUS, source)
        yield from self._make(loaded, [handle], result)
        return result

    def _do_restore(self, _, number):
        value = np.int32(self.script.outside)
        effects.CHUNKS["initial"] = value.tobytes()
        effects.COMMITTED.add("initial")
        result = self._new(self._devices(number, 2), value)
        shape = {"xla_primitive_type_str": "S32", "dimensions": ()}
        stored = _stored("initial", self.arrays[result])
        loaded = (yield _builtin("persistence_read", **stored, shape=shape)).compile_response
        yield from self._make(loaded, [], result)
        return result

    def _do_save(self, handle, _):
        array, before = self.arrays[handle], set(self.world.saved)
        yield from self._save(handle, array)
        for name in self.world.saved.keys() - before:
            is_right = effects.CHUNKS[name] == self.world.saved[name].value.tobytes()
            assert is_right, "a saved value is wrong"

    def _do_publish(self, handle, _):
        yield from self._publish(handle, self.arrays[handle])

    def _do_copy(self, handle, number):
        source = self.arrays[handle]
        devices = self._devices(number, len(source.devices))
        result = self._new(devices, source.value, source)
        request = {"array_handles": [handle], "device_ids": devices, "result_handles": [result]}
        self._call(copy_arrays_request=request)
        return result
        yield

    def _do_fetch(self, handle, number):
        self.fetch(handle)
        if not number & 1:
            yield from self._do_wait(handle, 0)

    def _do_wait(self, handle, _):
        array = self.arrays[handle]
        response = yield {"check_value_ready_request": {"value_handles": [handle]}}
        self.judge(array, status := response.response_metadata.status)
        missing = [call for call in self._owed[id(array)] if not self.called[call]]
        assert status.code or not missing, "a callback was skipped"

    def _do_delete(self, handle, _):
        self.delete(handle)
        return
        yield


class Reader(FeatureClient):
    """Looks a published name up, and fetches it."""

    def __init__(self, world):
        super().__init__(world)
        self._advance(self._read())

    def judge(self, array, status):
        assert Code(status.code) == Code.OK, f"a published array is lost: {status.message}"

    def _read(self):
        yield from self._look_up()
        for handle in self.arrays:
            self.fetch(handle)
