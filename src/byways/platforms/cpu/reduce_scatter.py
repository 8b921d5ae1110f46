"""Compiles reduce-scatter into an all-reduce and a slice, for jaxlib before 0.12 on CPU.

Those releases call a Gloo algorithm that overwrites a buffer which it may still be sending, so a
block larger than a socket's buffer arrives wrong, with no error (jax#40830). The algorithm also
gives up on a device that is 30 s late. The pass here runs after all of XLA's own, so it also sees
any reduce-scatter that the partitioner inserts. A compiled program may run on any devices, so the
pass does not ask whether they span hosts.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt
from jaxlib import _hlo, _xla, version

from byways.base.errors import Code, refusal
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.dtypes import BY_NAME
from byways.platforms.cpu.groups import groups_of

BROKEN = version.__version_info__ < (0, 12)

_OPCODE = "reduce-scatter"
_LINE = re.compile(rf'^ +(?:ROOT )?%?(\S+) = [^"\n]* {_OPCODE}\(.*', re.MULTILINE)
_BEFORE_SCHEDULING = 0
_interfaces: dict[int, bytes] = {}
"""The original shapes and donations of each module that the pass has rewritten, by module id.

An entry stays until `restore_interface` puts it back into the compiled module.
"""

Instruction = pb.HloGraph.Instruction


@functools.cache
def replace_if_broken() -> None:
    """If this jaxlib's reduce-scatter is broken, replace it in all later CPU compilations."""
    if BROKEN:
        _xla.register_xla_transform("byways-reduce-scatter", _BEFORE_SCHEDULING, _replace_all)


def restore_interface(module: pb.HloModule) -> bool:
    """Puts back in `module` what jaxlib dropped when our pass replaced its reduce-scatters.

    That is the memory kinds, and in jaxlib 0.10.2 also the donations. Returns whether the pass had
    rewritten this module. Only the module's description needs them, and not its compiled code: CPUs
    have one memory, and workers free donated arguments.
    """
    interface = _interfaces.pop(module.id, None)
    if interface is not None:
        module.ClearField("host_program_shape")
        module.ClearField("input_output_alias")
        module.MergeFromString(interface)
    return interface is not None


def refuse_if_broken(hlo_text: str) -> None:
    """Raises if a program still has a reduce-scatter that this jaxlib would compute wrongly.

    That happens when the executable was compiled elsewhere, without the pass that replaces it.
    """
    if BROKEN and _LINE.search(hlo_text):
        raise refusal(
            "this executable has a reduce-scatter (psum_scatter), which gives wrong values between "
            f"hosts with the workers' jaxlib {version.__version__}. Let the cluster compile the "
            "function instead of loading a serialized executable, or use jax 0.12 or later",
            Code.FAILED_PRECONDITION,
        )


def _replace_all(serialized: bytes) -> bytes | None:
    """Replace every reduce-scatter in a serialized HLO module. Returns None if there is none."""
    if _OPCODE.encode() not in serialized:
        return None
    text = _hlo.HloModule.from_serialized_hlo_module_proto(serialized).to_string()
    lines = {match[1]: match[0] for match in _LINE.finditer(text)}
    if not lines:
        return None
    before = pb.HloModule.FromString(serialized)
    _interfaces[before.id] = pb.HloModule(
        host_program_shape=before.host_program_shape, input_output_alias=before.input_output_alias
    ).SerializeToString()
    module = pb.HloGraph.FromString(serialized)
    for computation in module.computations:
        old = {instruction.id: instruction for instruction in computation.instructions}
        ids, new = itertools.count(max(old) + 1), list[Instruction]()
        for instruction in old.values():
            # StableHLO's reduce-scatter has one operand, and no pass for CPUs combines them.
            if instruction.opcode == _OPCODE:
                (operand,) = instruction.operand_ids
                ranks = _ranks(lines[instruction.name], module.device_assignment)
                new += _replacement(instruction, old[operand].shape, ranks, ids)
            else:
                new.append(instruction)
        if len(new) > len(old):
            del computation.instructions[:]
            computation.instructions.extend(new)
    return module.SerializeToString()


def _ranks(line: str, assignment: pb.DeviceAssignment) -> npt.NDArray[np.int64]:
    """Each device's rank in its group of the collective on `line`, by replica and partition."""
    ranks = np.zeros((assignment.replica_count, assignment.computation_count), np.int64)
    (groups,) = groups_of(line, *ranks.shape)
    for group in groups:
        ranks.flat[list(group)] = range(len(group))
    return ranks


def _shape(dtype: str, dimensions: Sequence[int] = ()) -> pb.XlaShape:
    return pb.XlaShape(
        element_type=BY_NAME[dtype].primitive,
        dimensions=dimensions,
        is_dynamic_dimension=[False] * len(dimensions),
        layout=pb.XlaLayout(minor_to_major=reversed(range(len(dimensions)))),
    )


def _replacement(
    scatter: Instruction, whole: pb.XlaShape, ranks: npt.NDArray[np.int64], ids: Iterator[int]
) -> list[Instruction]:
    """The instructions that replace `scatter`: an all-reduce, and this device's slice of it."""
    added: list[Instruction] = []

    def add(opcode: str, shape: pb.XlaShape, *operands: Instruction) -> Instruction:
        name = f"{scatter.name}.{opcode}.{len(added)}"
        added.append(Instruction(name=name, opcode=opcode, shape=shape, id=next(ids)))
        added[-1].operand_ids.extend(operand.id for operand in operands)
        if opcode == "dynamic-slice":
            added[-1].dynamic_slice_sizes.extend(shape.dimensions)
        return added[-1]

    def constant(values: npt.NDArray[np.int64]) -> Instruction:
        made = add("constant", _shape("int64", values.shape))
        made.literal.CopyFrom(pb.HloGraph.Literal(shape=made.shape, s64s=values.ravel().tolist()))
        return made

    # The copy keeps the operand, groups, channel, reducer and control predecessors.
    total = Instruction()
    total.CopyFrom(scatter)
    total.opcode, total.id = "all-reduce", next(ids)
    total.shape.CopyFrom(whole)
    (axis,) = scatter.dimensions
    del total.dimensions[:]

    device = add("replica-id", _shape("uint32")), add("partition-id", _shape("uint32"))
    starts = constant(ranks * scatter.shape.dimensions[axis])
    cell = add("dynamic-slice", _shape("int64", (1, 1)), starts, *device)
    start = add("bitcast", _shape("int64"), cell)
    zero = constant(np.zeros((), np.int64))
    corner = [start if at == axis else zero for at in range(len(whole.dimensions))]
    part = add("dynamic-slice", scatter.shape, total, *corner)
    part.id = scatter.id  # The reduce-scatter's users now read the slice.
    return [total, *added]
