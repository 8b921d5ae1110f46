"""Reading out of an XLA executable all that the proxy and its clients need to know."""

import zlib
from typing import Any

from byways.errors import Code, refusal
from byways.ifrt import dtypes
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.layout import order_of
from byways.link.programs import Description, Signature, Slot
from byways.worker.platforms.callbacks import count_callbacks

_TUPLE = 13
_COLLECTIVES = ("all-", "collective-", "reduce-scatter", "ragged-all-", "send", "recv")


def _slot(shape: pb.XlaShape) -> Slot:
    if shape.element_type == _TUPLE:
        raise refusal("Byways runs no programs that take or return tuples", Code.UNIMPLEMENTED)
    dtype = dtypes.from_primitive(shape.element_type)
    return Slot(dtype.name, tuple(shape.dimensions), order_of(shape.layout.minor_to_major))


def describe(executable: Any) -> Description:
    (hlo,) = executable.hlo_modules()
    module = pb.HloModule.FromString(hlo.as_serialized_hlo_module_proto())
    parameters, result = module.host_program_shape.parameters, module.host_program_shape.result
    results = result.tuple_shapes if result.element_type == _TUPLE else [result]
    # `jax.buffer_donor` in the source is an offer; these are the offers that the compiler took.
    donated = sorted({entry.parameter_number for entry in module.input_output_alias.entries})
    collective = any(
        instruction.opcode.startswith(_COLLECTIVES)
        for computation in module.computations
        for instruction in computation.instructions
    )
    hlo_text = executable.get_hlo_text()
    signature = Signature(
        module.name,
        tuple(map(_slot, parameters)),
        tuple(map(_slot, results)),
        tuple(donated),
        collective,
        count_callbacks(hlo_text),
    )

    metadata = pb.MetadataResponse(
        parameter_layouts_list={"layouts": [shape.layout for shape in parameters]},
        output_layouts_list={"layouts": [shape.layout for shape in results]},
        donated_input_indices={"donated_input_indices": donated},
        size_of_generated_code_in_bytes=executable.size_of_generated_code_in_bytes(),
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
        metadata.output_memory_kinds.memory_kind_lists.add(memory_kinds=kinds)
    stats = executable.get_compiled_memory_stats()
    for field in pb.CompiledMemoryStats.DESCRIPTOR.fields:
        setattr(metadata.compiled_memory_stats, field.name, getattr(stats, field.name))

    cost = {name: float(value) for name, value in executable.cost_analysis().items()}
    text = zlib.compress(hlo_text.encode(), 1)
    return Description(signature, metadata.SerializeToString(), cost, text)
