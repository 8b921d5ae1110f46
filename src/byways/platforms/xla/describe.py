"""Reads from an XLA executable all that the proxy and its clients need to know about it."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

from byways.base.errors import Code, refusal
from byways.ifrt import dtypes
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.layout import order_of, tile_shapes_of
from byways.platforms.xla.callbacks import count_callbacks
from byways.platforms.xla.opcodes import COLLECTIVE_PREFIXES
from byways.protocol.programs import Description, Signature, Slot

_TUPLE = 13
_HOST_MEMORY = 5


def _slot(shape: pb.XlaShape) -> Slot:
    if shape.element_type == _TUPLE:
        raise refusal("Byways runs no programs that take or return tuples", Code.UNIMPLEMENTED)
    dtype = dtypes.from_primitive(shape.element_type)
    order, on_host = (
        order_of(shape.layout.minor_to_major),
        shape.layout.memory_space == _HOST_MEMORY,
    )
    return Slot(dtype.name, tuple(shape.dimensions), order, on_host, tile_shapes_of(shape.layout))


def _read(executable: Any) -> tuple[pb.HloModule, str]:
    (hlo,) = executable.hlo_modules()
    return pb.HloModule.FromString(hlo.as_serialized_hlo_module_proto()), hlo.to_string()


def _shapes(module: pb.HloModule) -> tuple[Sequence[pb.XlaShape], Sequence[pb.XlaShape]]:
    parameters, result = module.host_program_shape.parameters, module.host_program_shape.result
    return parameters, result.tuple_shapes if result.element_type == _TUPLE else [result]


def signature_of(executable: Any) -> Signature:
    return _signature(*_read(executable))


def _signature(module: pb.HloModule, hlo_text: str) -> Signature:
    parameters, results = _shapes(module)
    # `jax.buffer_donor` in the source is an offer; these are the offers that the compiler took.
    donated = sorted({entry.parameter_number for entry in module.input_output_alias.entries})
    collective = any(
        instruction.opcode.startswith(COLLECTIVE_PREFIXES)
        for computation in module.computations
        for instruction in computation.instructions
    )
    return Signature(
        module.name,
        tuple(map(_slot, parameters)),
        tuple(map(_slot, results)),
        tuple(donated),
        collective,
        count_callbacks(hlo_text),
    )


def describe(executable: Any, restore: Callable[[pb.HloModule], bool] | None = None) -> Description:
    """Describe `executable`. If it was compiled without devices, it has no size and no cost.

    `restore` may correct the module's shapes and donations, and returns whether it did.
    """
    loaded = hasattr(executable, "execute_sharded")
    module, hlo_text = _read(executable)
    restored = restore is not None and restore(module)
    signature, (parameters, results) = _signature(module, hlo_text), _shapes(module)
    metadata = pb.MetadataResponse(
        parameter_layouts_list={"layouts": [shape.layout for shape in parameters]},
        output_layouts_list={"layouts": [shape.layout for shape in results]},
        donated_input_indices={"donated_input_indices": signature.donated},
        size_of_generated_code_in_bytes=executable.size_of_generated_code_in_bytes()
        if loaded
        else 0,
    )
    for target, shardings in (
        (metadata.parameter_shardings, executable.get_parameter_shardings()),
        (metadata.output_shardings, executable.get_output_shardings()),
    ):
        if shardings is not None:
            target.SetInParent()
            for sharding in shardings:
                target.shardings.add().ParseFromString(sharding.SerializeToString())
    for kinds in executable.get_output_memory_kinds():
        if restored:
            kinds = ["pinned_host" if slot.on_host else "device" for slot in signature.results]
        metadata.output_memory_kinds.memory_kind_lists.add(memory_kinds=kinds)
    stats = executable.get_compiled_memory_stats()
    for field in pb.CompiledMemoryStats.DESCRIPTOR.fields:
        setattr(metadata.compiled_memory_stats, field.name, getattr(stats, field.name))

    analysis = executable.cost_analysis() if loaded else {}
    cost = {name: float(value) for name, value in analysis.items()}
    text = zlib.compress(hlo_text.encode(), 1)
    return Description(signature, metadata.SerializeToString(), cost, text)
