"""Finds what makes a program's results depend on more than its arguments."""

import re
import zlib

from jax.interpreters import mlir
from jaxlib import _jax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from msgspec.structs import replace

from byways.protocol.plugin import DEVICE_TAG_SHAPE
from byways.protocol.programs import Description, Source

_DRAWS = (b" rng(", b" rng-get-and-update-state(")
_EFFECT = b"custom_call_has_side_effect=true"
_CALLBACK = re.compile(r"xla_ffi_python_\w+_callback")
_HARMLESS = re.compile(
    rb'custom_call_target="(xla_\w*python\w*_callback|Sharding|xla\.sdy\.\w+|annotate_device_placement)"'
)


def mark_impurity(description: Description) -> Description:
    """Set `Signature.impure` if the program uses XLA's own random state, or has a side effect.

    Host callbacks do not count: their results are recorded, and reused if a run is repeated.
    """
    text = zlib.decompress(description.text)
    effects = [line for line in text.splitlines() if _EFFECT in line] if _EFFECT in text else []
    if any(draw in text for draw in _DRAWS) or not all(map(_HARMLESS.search, effects)):
        return replace(description, signature=replace(description.signature, impure=True))
    return description


def tag_callbacks(source: Source) -> Source:
    """Adds the device's number as a last argument to host callbacks that each device calls.

    Only callbacks that return something are changed.

    XLA does not tell a callback which device called it. A replay needs that, to give each device
    the result that it got the first time.
    """
    if source.partitions == 1 or b"xla_ffi_python_" not in source.module:
        return source
    with mlir.make_ir_context():
        module, calls = _jax.mlir.deserialize_portable_artifact(source.module), []

        def visit(op: ir.Operation) -> ir.WalkResult:
            if op.name == "stablehlo.custom_call" and _is_called_by_each_device(op):
                calls.append(op)
            return ir.WalkResult.ADVANCE

        module.operation.walk(visit)
        for call in calls:
            _tag(call)
        if not calls:
            return source
        version = stablehlo.get_current_version()
        return replace(source, module=_jax.mlir.serialize_portable_artifact(module, version, True))


def _is_called_by_each_device(call: ir.Operation) -> bool:
    attributes = {name: str(call.attributes[name]) for name in call.attributes}
    returns = any(isinstance(result.type, ir.RankedTensorType) for result in call.results)
    # That is how JAX marks a callback inside `shard_map`, for Shardy and for GSPMD.
    sharding = attributes.get("sdy.sharding") or attributes.get("mhlo.sharding", "")
    per_device = "@empty_mesh" in sharding or "{manual}" in sharding
    return bool(_CALLBACK.search(attributes["call_target_name"])) and returns and per_device


def _tag(call: ir.Operation) -> None:
    attributes = {name: call.attributes[name] for name in call.attributes}
    with ir.InsertionPoint(call), call.location:
        kind = ir.RankedTensorType.get(list(DEVICE_TAG_SHAPE), ir.IntegerType.get_unsigned(32))
        tag = stablehlo.reshape(kind, stablehlo.partition_id())
        if "operand_layouts" in attributes:
            rank = len(DEVICE_TAG_SHAPE)
            order = ", ".join(map(str, reversed(range(rank))))
            layout = ir.Attribute.parse(f"dense<[{order}]> : tensor<{rank}xindex>")
            layouts = [*ir.ArrayAttr(attributes["operand_layouts"]), layout]
            attributes["operand_layouts"] = ir.ArrayAttr.get(layouts)
        types = [result.type for result in call.results]
        tagged = ir.Operation.create(call.name, types, [*call.operands, tag], attributes)
    for old, new in zip(call.results, tagged.results, strict=True):
        old.replace_all_uses_with(new)
    call.erase()
