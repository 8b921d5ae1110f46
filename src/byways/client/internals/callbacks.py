"""Patches JAX to run programs with host callbacks, which the stock client refuses."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from byways.client.callbacks import Callback
from byways.client.internals import waits
from byways.client.internals.backends import channel_of, channels, private
from byways.protocol.plugin import program_marked_in

MAX_RUNS_AHEAD = 64
"""How many calls of programs with host callbacks a thread may have in flight before it waits."""


def add_backends(backend: Any) -> None:
    """Add the backends that host callbacks need to JAX's table, unless `jax_platforms` has them.

    JAX puts a callback's arguments on the local `cpu` backend. It also looks an accelerator up by
    name, such as "cuda", so the cluster's `backend` is registered under that name too.
    """
    bridge, named = private("xla_bridge"), (jax.config.jax_platforms or "cpu,cuda,tpu").split(",")
    # If JAX does not hold this lock, the user is making a client by hand: leave JAX's table alone.
    if bridge._backend_lock.locked():
        if "cpu" not in named:
            bridge._backends["cpu"] = bridge._init_backend("cpu")
        name = "cuda" if backend.platform == "gpu" else backend.platform
        if name != "cpu" and not {name, backend.platform} & set(named):
            bridge._backends[name] = backend


def patch_callbacks() -> None:
    compiler, bridge = private("compiler"), private("xla_bridge")
    executor, tokens = private("interpreters.pxla").ExecuteReplicated, private("dispatch")
    stock_compile, stock_init = compiler.backend_compile_and_load, executor.__init__
    _ = bridge._backend_lock, bridge._init_backend, executor.has_host_callbacks
    _ = tokens.runtime_tokens.output_runtime_tokens, tokens.runtime_tokens.current_tokens
    _ = tokens.RuntimeTokenSet.clear, executor.has_unordered_effects
    client = private("lib").xla_client
    copy = _copying_across_backends(client.batched_copy_array_to_devices_with_sharding)
    ahead, limit_waits = threading.local(), waits.limiting_waits()

    @functools.wraps(stock_compile)
    def compile_and_load(
        backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Any
    ) -> Any:
        channel = channel_of(backend) if host_callbacks else None
        if channel is None:
            return stock_compile(backend, module, executable_devices, options, host_callbacks)
        # The program names its callbacks only by index, so it compiles without them.
        executable = stock_compile(backend, module, executable_devices, options, ())
        program = program_marked_in(executable.fingerprint)
        if program is not None:  # None means that the compiled program calls no callback.
            limit_waits()
            setting = jax.config.jax_enable_x64, {device.id for device in executable_devices}
            channel.callbacks.register(program, [_within(*setting, c) for c in host_callbacks])
        return executable

    def call(self: Any, *args: Any) -> Any:
        """Run a program, but first wait if this thread has too many unfinished runs.

        The proxy cannot apply backpressure to a client whose callbacks it is waiting for.
        """
        unfinished = ahead.__dict__.setdefault("runs", deque())
        if len(unfinished) >= MAX_RUNS_AHEAD:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # The results carry the error.
                unfinished.popleft().block_until_ready()
        results = executor.__call__(self, *args)
        latest, devices = tokens.runtime_tokens.output_runtime_tokens, self._local_devices
        unfinished.append(latest[devices[0]])
        # `effects_barrier` waits for each device's last run, but here only runs on the same list
        # of devices are in order.
        latest[tuple(devices)] = latest[devices[0]]
        return results

    paced = type(executor.__name__, (executor,), {"__slots__": (), "__call__": call})

    @functools.wraps(stock_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        if self.has_host_callbacks and channel_of(self.backend):
            # The flag keeps even pure callbacks off jit's C++ path, which would bypass `call`.
            self.__class__, self.has_unordered_effects = paced, True

    compiler.backend_compile_and_load, executor.__init__ = compile_and_load, init
    client.batched_copy_array_to_devices_with_sharding = copy
    if jax.__version_info__ < (0, 12, 1):
        tokens.RuntimeTokenSet.block_until_ready = _barrier


def _barrier(tokens: Any) -> None:
    """Wait for all effects, then clear their tokens, even if one has failed.

    JAX's own barrier keeps a failed token, so one error would fail every later barrier.
    """
    waiting = [*tokens.current_tokens.values(), *tokens.output_runtime_tokens.values()]
    first = None
    for token in waiting:
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            first = first or error
    tokens.clear()
    if first is not None:
        raise first


def _copying_across_backends(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap jaxlib's copy to work between the cluster and local devices, as callbacks need."""
    shard_args = private("interpreters.pxla").shard_args
    single: Any = jax.sharding.make_single_device_sharding

    def crosses(array: Any, devices: Any) -> bool:
        source, target = array.sharding._device_assignment[0].client, devices[0].client
        return source is not target and (source in channels or target in channels)

    def copy_one(array: Any, devices: Any, sharding: Any, semantics: Any) -> Any:
        if not crosses(array, devices):
            return stock([array], [devices], [sharding], [semantics])[0]
        if not getattr(getattr(sharding, "spec", None), "unreduced", None):
            return shard_args([sharding], [None], [semantics], [np.asarray(array)])[0]
        shards = [  # An unreduced array has no single value, so copy each shard.
            jax.device_put(
                np.asarray(shard),
                single(device, memory_kind=sharding.memory_kind),
            )
            for shard, device in zip(array._arrays, devices, strict=True)
        ]
        return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)

    def copy(arrays: Any, device_lists: Any, shardings: Any, semantics: Any) -> Any:
        if all(device_lists) and any(map(crosses, arrays, device_lists)):
            return list(map(copy_one, arrays, device_lists, shardings, semantics))
        return stock(arrays, device_lists, shardings, semantics)

    return copy


def _within(x64: bool, devices: set[int], callback: Callback) -> Callback:
    """Wrap a host callback to run with its program's x64 setting, and to fail on a deadlock.

    `jax.enable_x64` applies to one thread, and callbacks run on other threads. `devices` are the
    program's, and the callback may wait only a limited time for an array on them.
    """

    def call(*arguments: Any) -> Sequence[Any]:
        with jax.enable_x64(x64), waits.holding(devices):
            return callback(*arguments)

    return call
