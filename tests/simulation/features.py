"""A client that also uses every feature: interrupts, callbacks, publishing, storage and sidecars.

A feature that takes several requests is a generator, which yields each and is sent its reply.
An empty request only lets other things happen first.
"""

import dataclasses

import msgspec
import numpy as np

from byways.base.errors import Code
from byways.ifrt import builtin_programs
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.colocated_pb2 import CustomCallProgram
from byways.protocol import plugin, values
from byways.proxy.core.programs import colocated
from simulation.client import Client, compile_request
from simulation.devices import MODULUS
from wire_client import spec

NAMES = "weights", "batch"


def _load(type_name, data):
    return {"compile_request": {"program": {"type_name": type_name, "data": data}}}


def _builtin(kind, **request):
    return _load(builtin_programs.TYPE_NAME, msgspec.json.encode({f"{kind}_request": request}))


def _stored(name, array):
    place = {"b64_location": b"/checkpoints", "b64_name": name.encode()}
    return place | {"devices": {"device_ids": array.devices}}


class Plugin:
    """The proxy's link to the client's plugin. A callback returns its program's number."""

    def __init__(self, client):
        self._client = client

    def send(self, message, payload=b""):
        if isinstance(message, plugin.Call):
            self._client.world.post(self, self._client, self._call, message, bytes(payload))

    def close(self):
        pass

    def _call(self, call, payload):
        world, session = self._client.world, self._client.session
        (device,) = values.unpack(call.arguments, payload)
        world.effect("callback", call.program, int(device))
        results, data = values.pack([np.array(call.program, np.uint32)], "results")
        answer = plugin.Return(call.call, results)
        world.post((self, "up"), self._client, self._answer, session, answer, data)

    def _answer(self, session, answer, data):
        if not session.closed:
            self._client.world.post((self, "head"), None, session.callbacks.answer, answer, data)


class FeatureClient(Client):
    def __init__(self, world):
        super().__init__(world)
        self.session.callbacks.link = Plugin(self)
        self._methods = {}
        """The one method of each colocated object, by its argument's devices and rank."""
        self._unheard = []
        """The replies that wait while the client is detached."""

    def act(self):
        if self.frozen:
            return self.attach() if self.rng.random() < 0.5 else None
        if not self.arrays or self.rng.random() < 0.55:
            return super().act()
        if self.rng.random() < 0.15:
            return self.rng.choice([self._interrupt, self._detach])()
        if self.rng.random() < 0.35:
            return self._advance(self.rng.choice([self._restore, self._look_up])())
        use = self.rng.choice(
            [
                self._call_back,
                self._call_colocated,
                self._save,
                self._publish,
                *[self._call_method] * 3,
            ]
        )
        self._advance(self._lend(use, self.rng.choice(list(self.arrays)[-4:])))

    # Detaching: the relay's link is down, so nothing passes either way, and nothing is lost.

    def _detach(self):
        self.frozen, self.session.detached = True, 0.0
        self.world.seen["detached"] += 1

    def attach(self):
        self.frozen, self.session.detached = False, None
        unheard, self._unheard = self._unheard, []
        self.send(*unheard)

    def send(self, *messages):
        if self.frozen:
            self._unheard += messages
        else:
            super().send(*messages)

    def _interrupt(self):
        for array in self.history:
            array.cancellable |= array.computed and not array.was_ready
        self.world.seen["interrupt"] += 1
        self.world.lenient = True  # The requests that were held back are all taken at once.
        self.session.interrupt()

    # Running the generators.

    def _advance(self, steps, response=None):
        def replied(response):
            self.world.post(self, self, self._advance, steps, response)

        if self.session.closed or (request := _next(steps, response)) is None:
            return
        self._call(replied, **request) if request else replied(None)

    def _lend(self, use, handle):
        """Keeps the array from other actions, which might delete it between two requests."""
        array = self.arrays.pop(handle)
        yield from use(handle, array)
        self.arrays[handle] = array

    def _run(self, loaded, arguments=(), results=()):
        """Runs a program once, and drops it. Returns the status that it ended with."""
        status = self._start(loaded, arguments, results)
        response = yield {"check_future_request": {"future_handle": status}}
        self._drop(loaded)
        return response.response_metadata.status

    def _drop(self, loaded):
        executable = {"loaded_executable_handle": loaded.loaded_executable_handle}
        self._call(loaded_executable_destruct_request=executable)

    def _start(self, loaded, arguments, results):
        status = next(self.numbers)
        self._call(
            loaded_executable_execute_request={
                "loaded_executable_handle": loaded.loaded_executable_handle,
                "args_handles": arguments,
                "result_array_handle": results,
                "execute_options": {"fill_status": True},
                "result_status_handle": status,
            }
        )
        return status

    def _make(self, loaded, arguments, handle):
        """Runs a program that has one result. Returns whether it succeeded."""
        array = self.arrays[handle]
        self.judge(array, status := (yield from self._run(loaded, arguments, [handle])))
        return not status.code

    # The features.

    def _call_back(self, handle, source):
        collective = self.rng.random() < 0.5
        words = b"callback " + b"collective " * collective + b"large" * source.value.ndim
        loaded = (
            yield {"compile_request": compile_request(source.devices, words)}
        ).compile_response
        program = plugin.program_marked_in(loaded.fingerprint_value)
        step = source.value * len(source.devices) if collective else 1
        result = self._new(source.devices, (source.value + step + program) % MODULUS, source)
        self.arrays[result].computed = True
        self.world.lenient = True  # A pending callback raises the client's limits.
        if (yield from self._make(loaded, [handle], result)):
            for device in range(len(source.devices)):
                assert ("callback", program, device) in self.world.effects, "a callback was skipped"

    def _define(self, name, source, uid):
        described = [spec("int32", source.value.shape, source.devices)]
        program = CustomCallProgram(
            type=colocated._CALL_TYPE,
            name=name,
            serialized_program_text=b"%d %d" % (next(self.world.numbers), uid),
            devices={"device_ids": source.devices},
            input_specs=described,
            output_specs=described,
        )
        return (yield _load(colocated.PROGRAM_TYPE, program.SerializeToString())).compile_response

    def _call_colocated(self, handle, source):
        loaded = yield from self._define("add", source, 0)
        result = self._new(source.devices, (source.value + 1) % MODULUS, source)
        yield from self._make(loaded, [handle], result)

    def _call_method(self, handle, source):
        """Calls an object several times without waiting. One that has failed is replaced."""
        key = source.devices, source.value.ndim
        if (method := self._methods.pop(key, None)) is None:
            method = (
                (yield from self._define("unknown", source, next(self.world.numbers))),
                0,
                source,
            )
        loaded, count, last = method
        for _ in range(self.rng.randint(1, 3)):
            count += 1
            result = self._new(source.devices, (source.value + count) % MODULUS, source)
            array = self.arrays[result]
            array.exposure |= last.exposure
            array.at_risk |= last.at_risk
            last, status = dataclasses.replace(array), self._start(loaded, [handle], [result])
            self.world.lenient = True
        response = yield {"check_future_request": {"future_handle": status}}
        self.judge(array, status := response.response_metadata.status)
        if status.code or key in self._methods:
            self._drop(loaded)
        else:
            self._methods[key] = loaded, count, last
            self.world.seen["method call"] += 1

    def finish_work(self):
        while self._methods:
            self._drop(self._methods.popitem()[1][0])

    def _save(self, handle, array):
        name = str(next(self.world.numbers))
        request = _stored(name, array) | {"shape": array.value.shape}
        loaded = (yield _builtin("persistence_write", **request)).compile_response
        self.judge(array, status := (yield from self._run(loaded, [handle])))
        if not status.code:
            self.world.seen["saved"] += 1
            self.world.saved[name] = array

    def _restore(self):
        if self.world.saved:
            name, array = self.rng.choice(list(self.world.saved.items()))
            array = dataclasses.replace(array, devices=self.rng.choice(self.places))
            shape = {"xla_primitive_type_str": "S32", "dimensions": array.value.shape}
            response = yield _builtin("persistence_read", **_stored(name, array), shape=shape)
            result = self._new(array.devices, array.value)
            self.world.seen["restored"] += yield from self._make(
                response.compile_response, [], result
            )

    def _publish(self, handle, array):
        """Follows `byways.publish`, which waits for its arrays before it hands them over."""
        world, name, number = self.world, self.rng.choice(NAMES), next(self.world.numbers)
        offer = (yield _builtin("offer", devices=array.devices)).compile_response
        response = yield {"check_value_ready_request": {"value_handles": [handle]}}
        self.judge(array, response.response_metadata.status)
        if response.response_metadata.status.code:
            return
        request = {"args_handles": [handle], "result_status_handle": next(self.numbers)}
        request["loaded_executable_handle"] = offer.loaded_executable_handle
        self._call(loaded_executable_execute_request=request)
        leaves, sharding = [(int(offer.fingerprint_value), 0)], pb.OpSharding().SerializeToString()
        world.offered[number] = dataclasses.replace(array, computed=False, cancellable=False)
        response = yield _builtin(
            "publish", name=name, description=b"%d" % number, shardings=[sharding], leaves=leaves
        )
        status = yield from self._run(response.compile_response)
        if not self._would_retry(status):
            self.judge(array, status)
        if not status.code:
            world.seen["published"] += 1
            world.names.add(name)

    def _look_up(self):
        if self.world.names:
            response = yield _builtin("lookup", name=self.rng.choice(sorted(self.world.names)))
            if code := response.response_metadata.status.code:
                assert code == Code.DATA_LOSS and self.world.faulted, "a published name is gone"
                return
            source = self.world.offered[int(response.compile_response.fingerprint_value)]
            result = self._new(source.devices, source.value, source)
            array = self.arrays.pop(result)
            status = yield from self._run(response.compile_response, [], [result])
            if not self._would_retry(status):
                self.judge(array, status)
            self.arrays[result] = array
            if status.code:
                self.delete(result)
            self.world.seen["looked up"] += not status.code

    def _would_retry(self, status):
        """`byways.publish` and `byways.lookup` try again if a loss came during the handover."""
        return "changed hands" in status.message and self.world.faulted


def _next(steps, response):
    try:
        return steps.send(response)
    except StopIteration:
        return None
