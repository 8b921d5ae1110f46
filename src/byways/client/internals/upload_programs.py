"""Uploads NumPy arrays over the plugin's own connections."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from byways.client.internals.backends import private
from byways.client.internals.leaves import op_sharding
from byways.client.internals.programs import TaggedProgram, require_tags
from byways.client.packs import Leaf, Value
from byways.client.transfers import upload_numbers
from byways.protocol.instructions import INLINE_BYTES
from byways.protocol.plugin import SmallUpload

_RESERVED = 32


class _Program(TaggedProgram):
    def __init__(
        self, leaf: Leaf, rows: tuple[int, ...], aval: Any, committed: bool, reserved: int
    ) -> None:
        guard = require_tags().transfer_guard_host_to_device
        super().__init__("upload", leaf.spread.devices, guard)
        self.leaf, self._rows, self._reserved = leaf, rows, reserved
        self._aval, self._committed = aval, committed

    def request(self) -> dict[str, Any]:
        leaf = self.leaf
        return {
            "xla_hlo_sharding": op_sharding(leaf),
            "memory_kind": leaf.sharding.memory_kind or "",
            "dtype": leaf.dtype.name,
            "shape": leaf.shape,
            "rows": self._rows,
            "reserved": self._reserved,
        }

    @functools.cached_property
    def _handlers(self) -> list[Any]:
        handler = private("interpreters.pxla").global_aval_to_result_handler
        return [handler(self._aval, self.leaf.sharding, self._committed)]


class Upload(_Program):
    """Uploads NumPy arrays of one shape, dtype and sharding, with one request for each array.

    `rows` has, for each device, the index of the distinct shard that it holds.
    """

    def __init__(self, leaf: Leaf, rows: tuple[int, ...], aval: Any, committed: bool) -> None:
        super().__init__(leaf, rows, aval, committed, 0)

    def __call__(self, shards: Sequence[Value]) -> Any:
        """Upload `shards` and return the `jax.Array`. The caller may then overwrite the shards.

        Returns None if the stock client must upload them instead.
        """
        size = self.leaf.shard_bytes
        if not self.is_worth(len(shards) * (1 + (size >> 20))):
            return None
        transfers, number = self.transfers, next(upload_numbers)
        # The bytes are queued first, so that Ctrl-C cannot leave a request waiting for them.
        try:
            if size * len(shards) <= INLINE_BYTES:
                transfers.send_small([SmallUpload(number, [shard.tobytes() for shard in shards])])
                made = self.run(number)
            else:
                flat = (np.ascontiguousarray(shard).reshape(-1) for shard in shards)
                with transfers.sending(number, [each.view(np.uint8).data for each in flat]):
                    made = self.run(number)
        except OSError:
            return None
        return made.consume_with_handlers(self._handlers)[0]


class ArgumentUpload(_Program):
    """Uploads jitted functions' small arguments, without a request to the proxy for each one.

    One request reserves a batch of arrays, and each upload fills the next of them. Those still
    unused are not `jax.Array`s yet, so `jax.live_arrays()` does not list them.
    """

    def __init__(self, leaf: Leaf, aval: Any) -> None:
        super().__init__(leaf, leaf.spread.rows, aval, True, _RESERVED)
        self._own = threading.local()

    def __call__(self, value: Any) -> tuple[Any, SmallUpload] | None:
        """Return a reserved `jax.Array` for `value`, and the message that carries its bytes.

        The array may be used only as an argument of a run, and the caller must send the message
        before that run. Returns None if the stock client must upload `value` instead.
        """
        indices = self.leaf.indices
        if not self.is_worth(len(indices)):
            return None
        # The batch of reserved arrays is put back only on success, since Ctrl-C could leave its
        # upload numbers out of step with its arrays.
        own = self._own.__dict__
        try:
            value = np.asarray(value, self.leaf.dtype)
            arrays, number, left = own.pop("batch", None) or self._reserve()
        except (OSError, OverflowError):
            return None
        rows = [value[at].tobytes() for at in indices] if len(indices) > 1 else [value.tobytes()]
        (array,) = arrays.consume_with_handlers(self._handlers, False)
        if left > 1:
            own["batch"] = arrays, number + len(rows), left - 1
        return array, SmallUpload(number, rows)

    def _reserve(self) -> tuple[Any, int, int]:
        self.transfers.small_sender()
        number = next(upload_numbers)
        return self.run(number), number, _RESERVED
