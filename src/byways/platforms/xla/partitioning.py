"""Partitions `custom_partitioning` calls in the compiler, with answers from the client's Python.

`protocol/partitioning.py` describes the exchange of questions and answers.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import msgspec
from jax._src import xla_bridge
from jax.interpreters import mlir
from jaxlib import xla_client

from byways.base.errors import Code, FailureError, refusal
from byways.protocol.partitioning import TARGET, Operand, Question, Site, asking
from byways.protocol.programs import Source

# These custom calls hold an address in the client's memory.
_CLIENT_POINTERS = {
    b"InspectSharding\0": "jax.debug.inspect_array_sharding",
    b"CustomSPMDPartitioning\0": "custom_partitioning",
}

# XLA does not say which compilation calls a partitioner, so such programs compile one at a time.
_turn = threading.Lock()
_unanswered: list[Question] = []
_visited: set[int] = set()


def refuse_client_pointers(source: Source) -> None:
    for call, feature in _CLIENT_POINTERS.items():
        if call in source.module:
            raise refusal(
                f"{feature} has the compiler call Python in the client, which takes the Byways "
                "plugin and Shardy. Install byways beside the client's jax, and leave "
                "BYWAYS_PLUGIN and jax_use_shardy_partitioner unset",
                Code.UNIMPLEMENTED,
            )


@contextlib.contextmanager
def answering(source: Source) -> Iterator[None]:
    """A context in which to compile `source`, if it may have `custom_partitioning` calls.

    If the client has yet to say how to partition some of them, this raises an error that carries
    those questions.
    """
    if source.compiled or TARGET.encode() not in source.module:
        yield
        return
    with _turn:
        _register()
        _unanswered.clear()
        _visited.clear()
        try:
            yield
        finally:
            if _unanswered:
                raise FailureError(asking(_unanswered)) from None


@functools.cache
def _register() -> None:
    register = functools.partial(
        xla_client.register_custom_call_partitioner,
        TARGET,
        lambda sharding, *_: sharding,  # Shardy has already propagated the shardings.
        _partition,
        lambda *_: None,
        can_side_effecting_have_replicated_sharding=True,
    )
    register()
    xla_bridge.register_plugin_callbacks(register)  # type: ignore[no-untyped-call]


def _partition(
    shapes: Sequence[Any], shardings: Sequence[Any], shape: Any, sharding: Any, config: bytes
) -> tuple[bytes, Sequence[Any], Any]:
    site = msgspec.msgpack.decode(config, type=Site)
    arguments = tuple(map(_operand, shapes, shardings))
    question = Question(site.number, arguments, _operand(shape, sharding))
    answer = dict(site.answers).get(question)
    if answer is None and question not in _unanswered:
        _unanswered.append(question)
    _visited.add(site.number)
    if _unanswered and len(_visited) == site.among:
        raise RuntimeError("the rest of this compilation would be wasted")
    if answer is None:
        return _placeholder(shapes, shardings, shape, sharding), shardings, sharding
    chosen = list(map(_read_sharding, answer.argument_shardings))
    return answer.module, chosen, _read_sharding(answer.result_sharding)


def _operand(shape: Any, sharding: Any) -> Operand:
    return Operand(repr(shape), sharding.to_proto().SerializeToString())


def _read_sharding(data: bytes) -> Any:
    proto = xla_client.OpSharding()
    proto.ParseFromString(data)
    return xla_client.HloSharding.from_proto(proto)


def _placeholder(
    shapes: Sequence[Any], shardings: Sequence[Any], shape: Any, sharding: Any
) -> bytes:
    """A dummy module of the right types, for a call that the client has not yet partitioned.

    It lets XLA go on, so that one compilation finds every call that needs the client's answer.
    """

    def shard_type(shape: Any, sharding: Any) -> str:
        shard = sharding.tile(shape)
        element = mlir.dtype_to_ir_type(jax.numpy.dtype(shard.numpy_dtype()))
        return f"tensor<{''.join(f'{size}x' for size in shard.dimensions())}{element}>"

    parts = ([shape], [sharding])
    if shape.is_tuple():
        parts = shape.tuple_shapes(), sharding.tuple_elements()
    with mlir.make_ir_context():
        arguments, results = list(map(shard_type, shapes, shardings)), list(map(shard_type, *parts))
    parameters = ", ".join(f"%a{at}: {kind}" for at, kind in enumerate(arguments))
    names, kinds = ", ".join(f"%r{at}" for at in range(len(results))), ", ".join(results)
    return f"""func.func @main({parameters}) -> ({kinds}) {{
      {names} = stablehlo.custom_call @unanswered() : () -> ({kinds})
      return {names} : {kinds}
    }}""".encode()
