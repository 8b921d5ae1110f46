"""Computes keys: 128-bit hashes by which `--resume` recognizes ops and arrays across runs.

Equal keys mean the same computation. A key may not be known when its op is issued, since an
upload's bytes can follow its op, and workers hash what they restore. No op waits for its key unless
it might be skipped.

Keys are part of the stored format: a change here makes every stored run compute again.
"""

import functools
import secrets
from collections.abc import Callable, Iterable, Sequence

import msgspec
import xxhash

from byways.base.topology import Topology
from byways.protocol.messages import encode
from byways.proxy.core.cluster.device_lists import DeviceList
from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.ops import ops
from byways.proxy.core.ops.arrays import Array
from byways.proxy.core.ops.ops import BoundProgram, Op

KEY_BYTES = 16
_MAX_REMEMBERED = 1024
digest: Callable[[bytes], bytes] = xxhash.xxh3_128_digest


Need = tuple[int, str]
"""An op that cannot be skipped, and so needs its inputs on the workers in every run: the number of
calls before the op, and a description such as "a save"."""


class Key(msgspec.Struct, gc=False, eq=False):
    """The hash that identifies an op or an array across runs. Its value may be filled in later."""

    value: bytes = b""
    """The key's 16 bytes. They are empty until the key is known."""
    computed: bool = False
    """Whether this key's array comes, directly or not, from running a program, as opposed to being
    only uploaded or restored data."""
    need: "Need | None" = None
    """For an array's key: the last op that reads the array and can never be skipped, if any."""
    is_freed: bool = False


def result_keys(key: bytes, count: int) -> list[bytes]:
    """Derive a hash for each of an op's `count` results from `key`, the hash of the op itself.

    The first result's hash equals `key`.
    """
    number = int.from_bytes(key)
    return [(number ^ index).to_bytes(KEY_BYTES) for index in range(count)]


def _shard_key(array: Array, shard: int, key: bytes) -> bytes:
    """Derive the hash that identifies one shard of `array` from `key`, the whole array's hash.

    It is the same whether the client fetches the shard directly, or first makes it an array.
    """
    return key if len(array.shard_shapes) == 1 else digest(encode(("shard", shard, key)))


class Keys:
    """Computes the hashes that identify a client's ops and arrays across runs."""

    def __init__(self, topology: Topology, uploads: Uploads, wake: Callable[[], None]) -> None:
        self._topology, self._uploads, self._wake = topology, uploads, wake
        uploads.hashes = True
        self.of: dict[int, Key] = {}
        """Maps each live array's handle to its identifying hash, even if its op was skipped."""
        self.arrays: dict[int, Array] = {}
        """The description of each array in `of`, except for those that are lost for good."""
        self.last_unmet_need: Need = 0, ""
        """The last op that can never be skipped, and that read an array which is now freed. No
        later snapshot has that array, so a resumed run must compute it again."""
        self._waiting: list[tuple[Sequence[Key], Callable[[list[bytes]], None]]] = []
        self._has_news = False
        self._devices = functools.lru_cache(_MAX_REMEMBERED)(self._hash_devices)
        self.description = functools.lru_cache(_MAX_REMEMBERED)(self._hash_description)

    def _hash_devices(self, device_list: DeviceList) -> bytes:
        """Hash a device list, including each device's host and slice.

        Hosts and slices decide the order in which collectives add, and so can change a result.
        """
        devices = (self._topology.all_devices[number] for number in device_list.devices)
        return digest(encode([(device.id, device.host, device.slice) for device in devices]))

    def _hash_description(self, array: Array) -> bytes:
        tiling = array.sharding.tiling
        tiles = tiling and (tiling.counts, tiling.tiles, tiling.partial)
        values = array.dtype.name, array.shape, array.shard_shapes, array.order, tiles
        return digest(
            encode((values, array.sharding.memory_kind, self._devices(array.device_list)))
        )

    # Keys that come late.

    def when_known(self, keys: Sequence[Key], then: Callable[[list[bytes]], None]) -> None:
        if all(values := [key.value for key in keys]):
            then(values)
        else:
            self._waiting.append((keys, then))

    def learn(self, key: Key, value: bytes | None) -> None:
        """Fill in a key that was not known yet.

        A `value` of None means that the key's op failed. The key is then random, and matches
        nothing.
        """
        key.value, self._has_news = value or secrets.token_bytes(KEY_BYTES), True
        self._wake()

    def advance(self) -> None:
        """Compute the keys whose inputs have become known since the last call.

        A key depends only on earlier keys, so one pass is enough.
        """
        if self._has_news:
            waiting, self._waiting, self._has_news = self._waiting, [], False
            for keys, then in waiting:
                if all(key.value for key in keys):
                    then([key.value for key in keys])
                else:
                    self._waiting.append((keys, then))

    def _derive(self, inputs: Sequence[Key], compute: Callable[[list[bytes]], bytes]) -> Key:
        key = Key()
        self.when_known(inputs, lambda values: setattr(key, "value", compute(values)))
        return key

    def combine(self, start: bytes, inputs: Sequence[Key]) -> Key:
        return self._derive(inputs, lambda values: digest(start + b"".join(values)))

    def results(self, source: Key, count: int, computed: bool = True) -> list[Key]:
        if source.value:
            return [Key(value, computed) for value in result_keys(source.value, count)]
        keys = [Key(b"", computed) for _ in range(count)]

        def fill(values: list[bytes]) -> None:
            for key, value in zip(keys, result_keys(values[0], count), strict=True):
                key.value = value

        self._waiting.append(([source], fill))
        return keys

    # Arrays.

    def is_computed(self, op: Op) -> bool:
        return type(op) is ops.Run or any(self.of[handle].computed for handle in op.reads())

    def add(self, op: Op, keys: Sequence[Key]) -> None:
        """Record `keys` as the hashes of `op`'s results, and forget the arrays that it frees."""
        self.forget(op.frees())
        self.of.update(zip(op.writes(), keys, strict=True))
        self.arrays.update(op.made())

    def mark_lost(self, handles: set[int]) -> None:
        """Note that arrays are lost for good. They keep their keys until they are freed."""
        for handle in handles:
            self.arrays.pop(handle, None)

    def forget(self, handles: Sequence[int]) -> None:
        for handle in handles:
            if (key := self.of.pop(handle, None)) is not None:
                self.arrays.pop(handle, None)
                key.is_freed = True
                if key.need is not None:
                    self.last_unmet_need = max(self.last_unmet_need, key.need)

    def note_need(self, keys: Iterable[Key], need: Need) -> None:
        for key in keys:
            key.need = need
            if key.is_freed:
                self.last_unmet_need = max(self.last_unmet_need, need)

    # Ops.

    def of_program(self, program: BoundProgram) -> bytes:
        return digest(b"program" + program.key + self._devices(program.device_list))

    def of_calls(self, op: ops.Run) -> list[Key]:
        """The identifying hash of each program call in `op`.

        There is one, unless the proxy has fused several consecutive calls into one loop.
        """
        program, inputs = self.of_program(op.program), [self.of[h] for h in op.arguments]
        calls = [self.combine(program, inputs)]
        while op.fused_loop and len(calls) < op.fused_loop.length:
            results, inputs = self.results(calls[-1], len(op.results)), inputs[:]
            for argument, result in op.fused_loop.feeds:
                inputs[argument] = results[result]
            calls.append(self.combine(program, inputs))
        return calls

    def of_op(self, op: Op) -> Key | None:
        """The hash that identifies `op` across runs, or None if such an op can never be skipped.

        For an op that calls a compiled program, use `of_calls` instead.
        """
        inputs = [self.of[handle] for handle in op.reads()]
        what: tuple[object, ...]
        match op:
            case ops.Fetch():
                array = self.arrays[op.handle]
                shard = array.device_list.hosts[op.device_list.host_of[0]][op.position]
                start = encode(("fetch", op.strides))
                return self._derive(inputs, lambda v: digest(start + _shard_key(array, shard, *v)))
            case ops.Alias():
                return self._derive(inputs, lambda v: _shard_key(op.part.array, op.part.shard, *v))
            case ops.Await():
                return self._derive(inputs, lambda v: digest(b"wait" + b"".join(sorted(v))))
            case ops.Upload():
                inputs = [Key() for _ in op.buffers]
                for buffer, key in zip(op.buffers, inputs, strict=True):
                    self._uploads.when_hashed(buffer.handle, functools.partial(self.learn, key))
                what = "bytes", [(each.strides, tuple(each.shards)) for each in op.buffers]
            case ops.Constant():
                inputs = [Key(digest(op.data))]
                what = "bytes", [(None, tuple(range(len(op.array.shard_shapes))))]
            case ops.Move():
                what = "move", [[part[2:] for part in parts] for parts in op.shards]
            case ops.Bitcast():
                what = ("bitcast",)
            case ops.Pack():
                what = "pack", op.shards
            case ops.Unpack():
                leaves = list(map(self.description, op.leaves))
                what = "unpack", list(map(bool, op.results)), leaves
            case _:
                return None
        array_key = self.description(op.array) if isinstance(op, ops.Make) else b""
        return self.combine(encode((*what, array_key)), inputs)
