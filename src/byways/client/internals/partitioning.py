"""Supports `custom_partitioning` and `inspect_array_sharding`, which call the client's Python.

The compiler runs on the head, and so cannot make those calls. `protocol/partitioning.py` describes
how it asks the plugin to make them, and how it gets the answers.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import msgspec

from byways.client.internals.backends import channels, private
from byways.protocol.partitioning import TARGET, Answer, Operand, Question, Site, questions_in

_CUSTOM, _INSPECT = "CustomSPMDPartitioning", "InspectSharding"

_inspectors: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()


def patch_partitioning() -> None:
    compiler, custom = private("compiler"), private("custom_partitioning")
    client, partitioners = private("lib").xla_client, custom._sharding_callbacks
    stock_compile = compiler.backend_compile_and_load
    stock_encode = client.encode_inspect_sharding_callback
    _ = custom._custom_partitioning_partition, custom.sdy_sharding_rule_to_mlir
    _ = custom.str_to_sdy_sharding_rule, jax.config.jax_use_shardy_partitioner

    def encode(callback: Any) -> Any:
        key = stock_encode(callback)
        _inspectors[key] = callback
        return key

    @functools.wraps(stock_compile)
    def compile_and_load(backend: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        def compile_module(module: Any) -> Any:
            return stock_compile(backend, module, *args, **kwargs)

        possible = (partitioners or _inspectors) and jax.config.jax_use_shardy_partitioner
        if possible and backend in channels and _calls_in(module):
            return _compile_in_rounds(module, compile_module)
        return compile_module(module)

    compiler.backend_compile_and_load = compile_and_load
    client.encode_inspect_sharding_callback = encode


def _calls_in(module: Any) -> dict[tuple[str, bytes], list[Any]]:
    """Find the ops of an MLIR module that call the client's Python during compilation.

    They are grouped by the custom call's target name and its `backend_config`.
    """
    ir = private("lib.mlir").ir
    known = {_CUSTOM: private("custom_partitioning")._sharding_callbacks, _INSPECT: _inspectors}
    calls: dict[tuple[str, bytes], list[Any]] = {}

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call":
            target = op.attributes["call_target_name"].value
            if target in known:
                key = op.attributes["backend_config"].value_bytes
                if key in known[target]:
                    calls.setdefault((target, key), []).append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return calls


def _compile_in_rounds(original: Any, compile_module: Callable[[Any], Any]) -> Any:
    ir, context = private("lib.mlir").ir, original.context
    module = ir.Module.parse(private("interpreters.mlir").module_to_bytecode(original), context)
    calls = _calls_in(module)
    functions, sites = list(calls), [Site(at, len(calls), []) for at in range(len(calls))]
    while True:
        with context, ir.Location.unknown():
            for (target, _), site, ops in zip(functions, sites, calls.values(), strict=True):
                for op in ops:
                    op.attributes["call_target_name"] = ir.StringAttr.get(TARGET)
                    op.attributes["backend_config"] = ir.StringAttr.get(
                        msgspec.msgpack.encode(site)
                    )
                    if target == _INSPECT:
                        op.attributes["sdy.sharding_rule"] = _identity_rule(op.result.type)
        try:
            return compile_module(module)
        except jax.errors.JaxRuntimeError as error:
            questions = questions_in(str(error))
            if not questions or any(each in dict(sites[each.site].answers) for each in questions):
                raise
        for question in questions:
            target, key = functions[question.site]
            if target == _INSPECT:
                answer = _inspect(key, question, calls[target, key][0].result.type)
            else:
                answer = _partition(key, question)
            sites[question.site].answers.append((question, answer))


def _identity_rule(kind: Any) -> Any:
    custom, factors = private("custom_partitioning"), " ".join(f"d{n}" for n in range(kind.rank))
    rule = custom.str_to_sdy_sharding_rule(f"{factors} -> {factors}")
    return custom.sdy_sharding_rule_to_mlir(rule, [kind], [kind])


def _read(operand: Operand) -> tuple[Any, Any]:
    client = private("lib").xla_client
    proto = client.OpSharding()
    proto.ParseFromString(operand.sharding)
    return client.Shape(operand.shape), client.HloSharding.from_proto(proto)


def _partition(key: bytes, question: Question) -> Answer:
    arguments = list(map(_read, question.arguments))
    module, shardings, sharding = private("custom_partitioning")._custom_partitioning_partition(
        [shape for shape, _ in arguments],
        [sharding for _, sharding in arguments],
        *_read(question.result),
        key,
    )
    *encoded, result = (each.to_proto().SerializeToString() for each in (*shardings, sharding))
    return Answer(module, tuple(encoded), result)


def _inspect(key: bytes, question: Question, kind: Any) -> Answer:
    (operand,) = question.arguments
    shape, sharding = _read(operand)
    _inspectors[key](sharding)
    sizes = "".join(f"{size}x" for size in sharding.tile(shape).dimensions())
    shard = f"tensor<{sizes}{kind.element_type}>"
    identity = f"func.func @main(%x: {shard}) -> {shard} {{ return %x : {shard} }}"
    return Answer(identity.encode(), (operand.sharding,), operand.sharding)
