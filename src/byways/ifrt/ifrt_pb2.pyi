from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Status(_message.Message):
    __slots__ = ("code", "message", "payload")
    class PayloadEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    payload: _containers.ScalarMap[str, bytes]
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., payload: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Serialized(_message.Message):
    __slots__ = ("type_name", "data")
    TYPE_NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    type_name: str
    data: bytes
    def __init__(self, type_name: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class AttributeMap(_message.Message):
    __slots__ = ("attributes",)
    class Value(_message.Message):
        __slots__ = ("string_value", "bool_value", "int64_value", "int64_list_value", "float_value")
        class Int64List(_message.Message):
            __slots__ = ("elements",)
            ELEMENTS_FIELD_NUMBER: _ClassVar[int]
            elements: _containers.RepeatedScalarFieldContainer[int]
            def __init__(self, elements: _Optional[_Iterable[int]] = ...) -> None: ...
        STRING_VALUE_FIELD_NUMBER: _ClassVar[int]
        BOOL_VALUE_FIELD_NUMBER: _ClassVar[int]
        INT64_VALUE_FIELD_NUMBER: _ClassVar[int]
        INT64_LIST_VALUE_FIELD_NUMBER: _ClassVar[int]
        FLOAT_VALUE_FIELD_NUMBER: _ClassVar[int]
        string_value: bytes
        bool_value: bool
        int64_value: int
        int64_list_value: AttributeMap.Value.Int64List
        float_value: float
        def __init__(self, string_value: _Optional[bytes] = ..., bool_value: bool = ..., int64_value: _Optional[int] = ..., int64_list_value: _Optional[_Union[AttributeMap.Value.Int64List, _Mapping]] = ..., float_value: _Optional[float] = ...) -> None: ...
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: AttributeMap.Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[AttributeMap.Value, _Mapping]] = ...) -> None: ...
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    attributes: _containers.MessageMap[str, AttributeMap.Value]
    def __init__(self, attributes: _Optional[_Mapping[str, AttributeMap.Value]] = ...) -> None: ...

class DType(_message.Message):
    __slots__ = ("kind",)
    KIND_FIELD_NUMBER: _ClassVar[int]
    kind: int
    def __init__(self, kind: _Optional[int] = ...) -> None: ...

class Shape(_message.Message):
    __slots__ = ("dims",)
    DIMS_FIELD_NUMBER: _ClassVar[int]
    dims: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dims: _Optional[_Iterable[int]] = ...) -> None: ...

class DeviceList(_message.Message):
    __slots__ = ("device_ids",)
    DEVICE_IDS_FIELD_NUMBER: _ClassVar[int]
    device_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, device_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ByteStrides(_message.Message):
    __slots__ = ("strides",)
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, strides: _Optional[_Iterable[int]] = ...) -> None: ...

class Sharding(_message.Message):
    __slots__ = ("serialized_sharding",)
    SERIALIZED_SHARDING_FIELD_NUMBER: _ClassVar[int]
    serialized_sharding: Serialized
    def __init__(self, serialized_sharding: _Optional[_Union[Serialized, _Mapping]] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("serialized_layout",)
    SERIALIZED_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    serialized_layout: Serialized
    def __init__(self, serialized_layout: _Optional[_Union[Serialized, _Mapping]] = ...) -> None: ...

class ArraySpec(_message.Message):
    __slots__ = ("dtype", "shape", "sharding", "layout")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SHARDING_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: Shape
    sharding: Sharding
    layout: bytes
    def __init__(self, dtype: _Optional[_Union[DType, _Mapping]] = ..., shape: _Optional[_Union[Shape, _Mapping]] = ..., sharding: _Optional[_Union[Sharding, _Mapping]] = ..., layout: _Optional[bytes] = ...) -> None: ...

class SingleDeviceSharding(_message.Message):
    __slots__ = ("device_id", "memory_kind")
    DEVICE_ID_FIELD_NUMBER: _ClassVar[int]
    MEMORY_KIND_FIELD_NUMBER: _ClassVar[int]
    device_id: int
    memory_kind: str
    def __init__(self, device_id: _Optional[int] = ..., memory_kind: _Optional[str] = ...) -> None: ...

class OpaqueSharding(_message.Message):
    __slots__ = ("devices", "memory_kind")
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_KIND_FIELD_NUMBER: _ClassVar[int]
    devices: DeviceList
    memory_kind: str
    def __init__(self, devices: _Optional[_Union[DeviceList, _Mapping]] = ..., memory_kind: _Optional[str] = ...) -> None: ...

class ConcreteSharding(_message.Message):
    __slots__ = ("devices", "shard_shapes", "memory_kind")
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    SHARD_SHAPES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_KIND_FIELD_NUMBER: _ClassVar[int]
    devices: DeviceList
    shard_shapes: _containers.RepeatedCompositeFieldContainer[Shape]
    memory_kind: str
    def __init__(self, devices: _Optional[_Union[DeviceList, _Mapping]] = ..., shard_shapes: _Optional[_Iterable[_Union[Shape, _Mapping]]] = ..., memory_kind: _Optional[str] = ...) -> None: ...

class ConcreteEvenSharding(_message.Message):
    __slots__ = ("devices", "shape", "shard_shape", "memory_kind", "is_fully_replicated")
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SHARD_SHAPE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_KIND_FIELD_NUMBER: _ClassVar[int]
    IS_FULLY_REPLICATED_FIELD_NUMBER: _ClassVar[int]
    devices: DeviceList
    shape: Shape
    shard_shape: Shape
    memory_kind: str
    is_fully_replicated: bool
    def __init__(self, devices: _Optional[_Union[DeviceList, _Mapping]] = ..., shape: _Optional[_Union[Shape, _Mapping]] = ..., shard_shape: _Optional[_Union[Shape, _Mapping]] = ..., memory_kind: _Optional[str] = ..., is_fully_replicated: bool = ...) -> None: ...

class HloSharding(_message.Message):
    __slots__ = ("devices", "xla_op_sharding", "memory_kind")
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    XLA_OP_SHARDING_FIELD_NUMBER: _ClassVar[int]
    MEMORY_KIND_FIELD_NUMBER: _ClassVar[int]
    devices: DeviceList
    xla_op_sharding: OpSharding
    memory_kind: str
    def __init__(self, devices: _Optional[_Union[DeviceList, _Mapping]] = ..., xla_op_sharding: _Optional[_Union[OpSharding, _Mapping]] = ..., memory_kind: _Optional[str] = ...) -> None: ...

class CompactLayout(_message.Message):
    __slots__ = ("major_to_minor",)
    MAJOR_TO_MINOR_FIELD_NUMBER: _ClassVar[int]
    major_to_minor: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, major_to_minor: _Optional[_Iterable[int]] = ...) -> None: ...

class PjRtLayout(_message.Message):
    __slots__ = ("xla_layout",)
    XLA_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    xla_layout: XlaLayout
    def __init__(self, xla_layout: _Optional[_Union[XlaLayout, _Mapping]] = ...) -> None: ...

class RemapPlan(_message.Message):
    __slots__ = ("output_specs", "mappings", "input_devices_for_output")
    class Mapping(_message.Message):
        __slots__ = ("in_array", "out_array", "from_start", "from_end", "from_step", "to_start", "to_end", "to_step")
        IN_ARRAY_FIELD_NUMBER: _ClassVar[int]
        OUT_ARRAY_FIELD_NUMBER: _ClassVar[int]
        FROM_START_FIELD_NUMBER: _ClassVar[int]
        FROM_END_FIELD_NUMBER: _ClassVar[int]
        FROM_STEP_FIELD_NUMBER: _ClassVar[int]
        TO_START_FIELD_NUMBER: _ClassVar[int]
        TO_END_FIELD_NUMBER: _ClassVar[int]
        TO_STEP_FIELD_NUMBER: _ClassVar[int]
        in_array: int
        out_array: int
        from_start: _containers.RepeatedScalarFieldContainer[int]
        from_end: _containers.RepeatedScalarFieldContainer[int]
        from_step: _containers.RepeatedScalarFieldContainer[int]
        to_start: _containers.RepeatedScalarFieldContainer[int]
        to_end: _containers.RepeatedScalarFieldContainer[int]
        to_step: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, in_array: _Optional[int] = ..., out_array: _Optional[int] = ..., from_start: _Optional[_Iterable[int]] = ..., from_end: _Optional[_Iterable[int]] = ..., from_step: _Optional[_Iterable[int]] = ..., to_start: _Optional[_Iterable[int]] = ..., to_end: _Optional[_Iterable[int]] = ..., to_step: _Optional[_Iterable[int]] = ...) -> None: ...
    class InputDevices(_message.Message):
        __slots__ = ("in_array", "device_list")
        IN_ARRAY_FIELD_NUMBER: _ClassVar[int]
        DEVICE_LIST_FIELD_NUMBER: _ClassVar[int]
        in_array: int
        device_list: DeviceList
        def __init__(self, in_array: _Optional[int] = ..., device_list: _Optional[_Union[DeviceList, _Mapping]] = ...) -> None: ...
    class InputDevicesForOutput(_message.Message):
        __slots__ = ("out_array", "input_devices")
        OUT_ARRAY_FIELD_NUMBER: _ClassVar[int]
        INPUT_DEVICES_FIELD_NUMBER: _ClassVar[int]
        out_array: int
        input_devices: _containers.RepeatedCompositeFieldContainer[RemapPlan.InputDevices]
        def __init__(self, out_array: _Optional[int] = ..., input_devices: _Optional[_Iterable[_Union[RemapPlan.InputDevices, _Mapping]]] = ...) -> None: ...
    OUTPUT_SPECS_FIELD_NUMBER: _ClassVar[int]
    MAPPINGS_FIELD_NUMBER: _ClassVar[int]
    INPUT_DEVICES_FOR_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    output_specs: _containers.RepeatedCompositeFieldContainer[ArraySpec]
    mappings: _containers.RepeatedCompositeFieldContainer[RemapPlan.Mapping]
    input_devices_for_output: _containers.RepeatedCompositeFieldContainer[RemapPlan.InputDevicesForOutput]
    def __init__(self, output_specs: _Optional[_Iterable[_Union[ArraySpec, _Mapping]]] = ..., mappings: _Optional[_Iterable[_Union[RemapPlan.Mapping, _Mapping]]] = ..., input_devices_for_output: _Optional[_Iterable[_Union[RemapPlan.InputDevicesForOutput, _Mapping]]] = ...) -> None: ...

class OpSharding(_message.Message):
    __slots__ = ("type", "tile_assignment_dimensions", "tile_assignment_devices", "replicate_on_last_tile_dim", "last_tile_dims", "iota_reshape_dims", "iota_transpose_perm", "named_sharding")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    TILE_ASSIGNMENT_DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    TILE_ASSIGNMENT_DEVICES_FIELD_NUMBER: _ClassVar[int]
    REPLICATE_ON_LAST_TILE_DIM_FIELD_NUMBER: _ClassVar[int]
    LAST_TILE_DIMS_FIELD_NUMBER: _ClassVar[int]
    IOTA_RESHAPE_DIMS_FIELD_NUMBER: _ClassVar[int]
    IOTA_TRANSPOSE_PERM_FIELD_NUMBER: _ClassVar[int]
    NAMED_SHARDING_FIELD_NUMBER: _ClassVar[int]
    type: int
    tile_assignment_dimensions: _containers.RepeatedScalarFieldContainer[int]
    tile_assignment_devices: _containers.RepeatedScalarFieldContainer[int]
    replicate_on_last_tile_dim: bool
    last_tile_dims: _containers.RepeatedScalarFieldContainer[int]
    iota_reshape_dims: _containers.RepeatedScalarFieldContainer[int]
    iota_transpose_perm: _containers.RepeatedScalarFieldContainer[int]
    named_sharding: Empty
    def __init__(self, type: _Optional[int] = ..., tile_assignment_dimensions: _Optional[_Iterable[int]] = ..., tile_assignment_devices: _Optional[_Iterable[int]] = ..., replicate_on_last_tile_dim: bool = ..., last_tile_dims: _Optional[_Iterable[int]] = ..., iota_reshape_dims: _Optional[_Iterable[int]] = ..., iota_transpose_perm: _Optional[_Iterable[int]] = ..., named_sharding: _Optional[_Union[Empty, _Mapping]] = ...) -> None: ...

class XlaLayout(_message.Message):
    __slots__ = ("minor_to_major", "tiles", "element_size_in_bits", "memory_space")
    class Tile(_message.Message):
        __slots__ = ("dimensions",)
        DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
        dimensions: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, dimensions: _Optional[_Iterable[int]] = ...) -> None: ...
    MINOR_TO_MAJOR_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_SIZE_IN_BITS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_SPACE_FIELD_NUMBER: _ClassVar[int]
    minor_to_major: _containers.RepeatedScalarFieldContainer[int]
    tiles: _containers.RepeatedCompositeFieldContainer[XlaLayout.Tile]
    element_size_in_bits: int
    memory_space: int
    def __init__(self, minor_to_major: _Optional[_Iterable[int]] = ..., tiles: _Optional[_Iterable[_Union[XlaLayout.Tile, _Mapping]]] = ..., element_size_in_bits: _Optional[int] = ..., memory_space: _Optional[int] = ...) -> None: ...

class XlaShape(_message.Message):
    __slots__ = ("element_type", "dimensions", "tuple_shapes", "layout", "is_dynamic_dimension")
    ELEMENT_TYPE_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    TUPLE_SHAPES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    IS_DYNAMIC_DIMENSION_FIELD_NUMBER: _ClassVar[int]
    element_type: int
    dimensions: _containers.RepeatedScalarFieldContainer[int]
    tuple_shapes: _containers.RepeatedCompositeFieldContainer[XlaShape]
    layout: XlaLayout
    is_dynamic_dimension: _containers.RepeatedScalarFieldContainer[bool]
    def __init__(self, element_type: _Optional[int] = ..., dimensions: _Optional[_Iterable[int]] = ..., tuple_shapes: _Optional[_Iterable[_Union[XlaShape, _Mapping]]] = ..., layout: _Optional[_Union[XlaLayout, _Mapping]] = ..., is_dynamic_dimension: _Optional[_Iterable[bool]] = ...) -> None: ...

class DeviceAssignment(_message.Message):
    __slots__ = ("replica_count", "computation_count", "computation_devices")
    class ComputationDevice(_message.Message):
        __slots__ = ("replica_device_ids",)
        REPLICA_DEVICE_IDS_FIELD_NUMBER: _ClassVar[int]
        replica_device_ids: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, replica_device_ids: _Optional[_Iterable[int]] = ...) -> None: ...
    REPLICA_COUNT_FIELD_NUMBER: _ClassVar[int]
    COMPUTATION_COUNT_FIELD_NUMBER: _ClassVar[int]
    COMPUTATION_DEVICES_FIELD_NUMBER: _ClassVar[int]
    replica_count: int
    computation_count: int
    computation_devices: _containers.RepeatedCompositeFieldContainer[DeviceAssignment.ComputationDevice]
    def __init__(self, replica_count: _Optional[int] = ..., computation_count: _Optional[int] = ..., computation_devices: _Optional[_Iterable[_Union[DeviceAssignment.ComputationDevice, _Mapping]]] = ...) -> None: ...

class CompileOptions(_message.Message):
    __slots__ = ("executable_build_options", "compile_portable_executable", "env_option_overrides")
    class DebugOptions(_message.Message):
        __slots__ = ("xla_gpu_analytical_latency_estimator_options", "xla_gpu_experimental_cost_model_gemm_tiling_options", "xla_backend_extra_options")
        class XlaGpuAnalyticalLatencyEstimatorOptionsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        class XlaGpuExperimentalCostModelGemmTilingOptionsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        class XlaBackendExtraOptionsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        XLA_GPU_ANALYTICAL_LATENCY_ESTIMATOR_OPTIONS_FIELD_NUMBER: _ClassVar[int]
        XLA_GPU_EXPERIMENTAL_COST_MODEL_GEMM_TILING_OPTIONS_FIELD_NUMBER: _ClassVar[int]
        XLA_BACKEND_EXTRA_OPTIONS_FIELD_NUMBER: _ClassVar[int]
        xla_gpu_analytical_latency_estimator_options: _containers.ScalarMap[str, str]
        xla_gpu_experimental_cost_model_gemm_tiling_options: _containers.ScalarMap[str, str]
        xla_backend_extra_options: _containers.ScalarMap[str, str]
        def __init__(self, xla_gpu_analytical_latency_estimator_options: _Optional[_Mapping[str, str]] = ..., xla_gpu_experimental_cost_model_gemm_tiling_options: _Optional[_Mapping[str, str]] = ..., xla_backend_extra_options: _Optional[_Mapping[str, str]] = ...) -> None: ...
    class BuildOptions(_message.Message):
        __slots__ = ("device_ordinal", "debug_options", "num_replicas", "num_partitions", "device_assignment")
        DEVICE_ORDINAL_FIELD_NUMBER: _ClassVar[int]
        DEBUG_OPTIONS_FIELD_NUMBER: _ClassVar[int]
        NUM_REPLICAS_FIELD_NUMBER: _ClassVar[int]
        NUM_PARTITIONS_FIELD_NUMBER: _ClassVar[int]
        DEVICE_ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
        device_ordinal: int
        debug_options: CompileOptions.DebugOptions
        num_replicas: int
        num_partitions: int
        device_assignment: DeviceAssignment
        def __init__(self, device_ordinal: _Optional[int] = ..., debug_options: _Optional[_Union[CompileOptions.DebugOptions, _Mapping]] = ..., num_replicas: _Optional[int] = ..., num_partitions: _Optional[int] = ..., device_assignment: _Optional[_Union[DeviceAssignment, _Mapping]] = ...) -> None: ...
    class EnvOptionOverridesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Empty
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Empty, _Mapping]] = ...) -> None: ...
    EXECUTABLE_BUILD_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    COMPILE_PORTABLE_EXECUTABLE_FIELD_NUMBER: _ClassVar[int]
    ENV_OPTION_OVERRIDES_FIELD_NUMBER: _ClassVar[int]
    executable_build_options: CompileOptions.BuildOptions
    compile_portable_executable: bool
    env_option_overrides: _containers.MessageMap[str, Empty]
    def __init__(self, executable_build_options: _Optional[_Union[CompileOptions.BuildOptions, _Mapping]] = ..., compile_portable_executable: bool = ..., env_option_overrides: _Optional[_Mapping[str, Empty]] = ...) -> None: ...

class XlaCompileOptions(_message.Message):
    __slots__ = ("compile_options",)
    COMPILE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    compile_options: CompileOptions
    def __init__(self, compile_options: _Optional[_Union[CompileOptions, _Mapping]] = ...) -> None: ...

class ExecutableAndOptions(_message.Message):
    __slots__ = ("compile_options",)
    COMPILE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    compile_options: CompileOptions
    def __init__(self, compile_options: _Optional[_Union[CompileOptions, _Mapping]] = ...) -> None: ...

class HloModule(_message.Message):
    __slots__ = ("name", "computations", "host_program_shape", "id", "input_output_alias")
    class Instruction(_message.Message):
        __slots__ = ("opcode",)
        OPCODE_FIELD_NUMBER: _ClassVar[int]
        opcode: str
        def __init__(self, opcode: _Optional[str] = ...) -> None: ...
    class Computation(_message.Message):
        __slots__ = ("instructions",)
        INSTRUCTIONS_FIELD_NUMBER: _ClassVar[int]
        instructions: _containers.RepeatedCompositeFieldContainer[HloModule.Instruction]
        def __init__(self, instructions: _Optional[_Iterable[_Union[HloModule.Instruction, _Mapping]]] = ...) -> None: ...
    class ProgramShape(_message.Message):
        __slots__ = ("parameters", "result")
        PARAMETERS_FIELD_NUMBER: _ClassVar[int]
        RESULT_FIELD_NUMBER: _ClassVar[int]
        parameters: _containers.RepeatedCompositeFieldContainer[XlaShape]
        result: XlaShape
        def __init__(self, parameters: _Optional[_Iterable[_Union[XlaShape, _Mapping]]] = ..., result: _Optional[_Union[XlaShape, _Mapping]] = ...) -> None: ...
    class Aliases(_message.Message):
        __slots__ = ("entries",)
        class Entry(_message.Message):
            __slots__ = ("parameter_number", "parameter_shape_index")
            PARAMETER_NUMBER_FIELD_NUMBER: _ClassVar[int]
            PARAMETER_SHAPE_INDEX_FIELD_NUMBER: _ClassVar[int]
            parameter_number: int
            parameter_shape_index: _containers.RepeatedScalarFieldContainer[int]
            def __init__(self, parameter_number: _Optional[int] = ..., parameter_shape_index: _Optional[_Iterable[int]] = ...) -> None: ...
        ENTRIES_FIELD_NUMBER: _ClassVar[int]
        entries: _containers.RepeatedCompositeFieldContainer[HloModule.Aliases.Entry]
        def __init__(self, entries: _Optional[_Iterable[_Union[HloModule.Aliases.Entry, _Mapping]]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    COMPUTATIONS_FIELD_NUMBER: _ClassVar[int]
    HOST_PROGRAM_SHAPE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    INPUT_OUTPUT_ALIAS_FIELD_NUMBER: _ClassVar[int]
    name: str
    computations: _containers.RepeatedCompositeFieldContainer[HloModule.Computation]
    host_program_shape: HloModule.ProgramShape
    id: int
    input_output_alias: HloModule.Aliases
    def __init__(self, name: _Optional[str] = ..., computations: _Optional[_Iterable[_Union[HloModule.Computation, _Mapping]]] = ..., host_program_shape: _Optional[_Union[HloModule.ProgramShape, _Mapping]] = ..., id: _Optional[int] = ..., input_output_alias: _Optional[_Union[HloModule.Aliases, _Mapping]] = ...) -> None: ...

class HloGraph(_message.Message):
    __slots__ = ("computations", "device_assignment")
    class Literal(_message.Message):
        __slots__ = ("shape", "s64s")
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        S64S_FIELD_NUMBER: _ClassVar[int]
        shape: XlaShape
        s64s: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, shape: _Optional[_Union[XlaShape, _Mapping]] = ..., s64s: _Optional[_Iterable[int]] = ...) -> None: ...
    class Instruction(_message.Message):
        __slots__ = ("name", "opcode", "shape", "literal", "dimensions", "dynamic_slice_sizes", "id", "operand_ids")
        NAME_FIELD_NUMBER: _ClassVar[int]
        OPCODE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        LITERAL_FIELD_NUMBER: _ClassVar[int]
        DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
        DYNAMIC_SLICE_SIZES_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        OPERAND_IDS_FIELD_NUMBER: _ClassVar[int]
        name: str
        opcode: str
        shape: XlaShape
        literal: HloGraph.Literal
        dimensions: _containers.RepeatedScalarFieldContainer[int]
        dynamic_slice_sizes: _containers.RepeatedScalarFieldContainer[int]
        id: int
        operand_ids: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, name: _Optional[str] = ..., opcode: _Optional[str] = ..., shape: _Optional[_Union[XlaShape, _Mapping]] = ..., literal: _Optional[_Union[HloGraph.Literal, _Mapping]] = ..., dimensions: _Optional[_Iterable[int]] = ..., dynamic_slice_sizes: _Optional[_Iterable[int]] = ..., id: _Optional[int] = ..., operand_ids: _Optional[_Iterable[int]] = ...) -> None: ...
    class Computation(_message.Message):
        __slots__ = ("instructions",)
        INSTRUCTIONS_FIELD_NUMBER: _ClassVar[int]
        instructions: _containers.RepeatedCompositeFieldContainer[HloGraph.Instruction]
        def __init__(self, instructions: _Optional[_Iterable[_Union[HloGraph.Instruction, _Mapping]]] = ...) -> None: ...
    COMPUTATIONS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    computations: _containers.RepeatedCompositeFieldContainer[HloGraph.Computation]
    device_assignment: DeviceAssignment
    def __init__(self, computations: _Optional[_Iterable[_Union[HloGraph.Computation, _Mapping]]] = ..., device_assignment: _Optional[_Union[DeviceAssignment, _Mapping]] = ...) -> None: ...

class CompiledMemoryStats(_message.Message):
    __slots__ = ("generated_code_size_in_bytes", "argument_size_in_bytes", "output_size_in_bytes", "alias_size_in_bytes", "temp_size_in_bytes", "host_generated_code_size_in_bytes", "host_argument_size_in_bytes", "host_output_size_in_bytes", "host_alias_size_in_bytes", "host_temp_size_in_bytes", "peak_memory_in_bytes")
    GENERATED_CODE_SIZE_IN_BYTES_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_SIZE_IN_BYTES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SIZE_IN_BYTES_FIELD_NUMBER: _ClassVar[int]
    ALIAS_SIZE_IN_BYTES_FIELD_NUMBER: _ClassVar[int]
    TEMP_SIZE_IN_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_GENERATED_CODE_SIZE_IN_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_ARGUMENT_SIZE_IN_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_OUTPUT_SIZE_IN_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_ALIAS_SIZE_IN_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_TEMP_SIZE_IN_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAK_MEMORY_IN_BYTES_FIELD_NUMBER: _ClassVar[int]
    generated_code_size_in_bytes: int
    argument_size_in_bytes: int
    output_size_in_bytes: int
    alias_size_in_bytes: int
    temp_size_in_bytes: int
    host_generated_code_size_in_bytes: int
    host_argument_size_in_bytes: int
    host_output_size_in_bytes: int
    host_alias_size_in_bytes: int
    host_temp_size_in_bytes: int
    peak_memory_in_bytes: int
    def __init__(self, generated_code_size_in_bytes: _Optional[int] = ..., argument_size_in_bytes: _Optional[int] = ..., output_size_in_bytes: _Optional[int] = ..., alias_size_in_bytes: _Optional[int] = ..., temp_size_in_bytes: _Optional[int] = ..., host_generated_code_size_in_bytes: _Optional[int] = ..., host_argument_size_in_bytes: _Optional[int] = ..., host_output_size_in_bytes: _Optional[int] = ..., host_alias_size_in_bytes: _Optional[int] = ..., host_temp_size_in_bytes: _Optional[int] = ..., peak_memory_in_bytes: _Optional[int] = ...) -> None: ...

class KeyValue(_message.Message):
    __slots__ = ("key", "value")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: bytes
    def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...

class InsertKeyValueRequest(_message.Message):
    __slots__ = ("kv",)
    KV_FIELD_NUMBER: _ClassVar[int]
    kv: KeyValue
    def __init__(self, kv: _Optional[_Union[KeyValue, _Mapping]] = ...) -> None: ...

class GetKeyValueRequest(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: str
    def __init__(self, key: _Optional[str] = ...) -> None: ...

class GetKeyValueResponse(_message.Message):
    __slots__ = ("kv",)
    KV_FIELD_NUMBER: _ClassVar[int]
    kv: KeyValue
    def __init__(self, kv: _Optional[_Union[KeyValue, _Mapping]] = ...) -> None: ...

class GetAliveTasksRequest(_message.Message):
    __slots__ = ("task_ids",)
    TASK_IDS_FIELD_NUMBER: _ClassVar[int]
    task_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, task_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class GetAliveTasksResponse(_message.Message):
    __slots__ = ("alive_task_ids", "incarnations")
    ALIVE_TASK_IDS_FIELD_NUMBER: _ClassVar[int]
    INCARNATIONS_FIELD_NUMBER: _ClassVar[int]
    alive_task_ids: _containers.RepeatedScalarFieldContainer[int]
    incarnations: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, alive_task_ids: _Optional[_Iterable[int]] = ..., incarnations: _Optional[_Iterable[int]] = ...) -> None: ...

class TaskInfo(_message.Message):
    __slots__ = ("task_id", "state", "incarnation")
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    task_id: int
    state: int
    incarnation: int
    def __init__(self, task_id: _Optional[int] = ..., state: _Optional[int] = ..., incarnation: _Optional[int] = ...) -> None: ...

class WatchTasksRequest(_message.Message):
    __slots__ = ("version_number",)
    VERSION_NUMBER_FIELD_NUMBER: _ClassVar[int]
    version_number: int
    def __init__(self, version_number: _Optional[int] = ...) -> None: ...

class WatchTasksResponse(_message.Message):
    __slots__ = ("task_state", "version_number")
    TASK_STATE_FIELD_NUMBER: _ClassVar[int]
    VERSION_NUMBER_FIELD_NUMBER: _ClassVar[int]
    task_state: _containers.RepeatedCompositeFieldContainer[TaskInfo]
    version_number: int
    def __init__(self, task_state: _Optional[_Iterable[_Union[TaskInfo, _Mapping]]] = ..., version_number: _Optional[int] = ...) -> None: ...

class LocalTopology(_message.Message):
    __slots__ = ("process_id", "devices", "partition_index")
    class Device(_message.Message):
        __slots__ = ("local_device_ordinal", "global_device_id", "partition_index")
        LOCAL_DEVICE_ORDINAL_FIELD_NUMBER: _ClassVar[int]
        GLOBAL_DEVICE_ID_FIELD_NUMBER: _ClassVar[int]
        PARTITION_INDEX_FIELD_NUMBER: _ClassVar[int]
        local_device_ordinal: int
        global_device_id: int
        partition_index: int
        def __init__(self, local_device_ordinal: _Optional[int] = ..., global_device_id: _Optional[int] = ..., partition_index: _Optional[int] = ...) -> None: ...
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    PARTITION_INDEX_FIELD_NUMBER: _ClassVar[int]
    process_id: int
    devices: _containers.RepeatedCompositeFieldContainer[LocalTopology.Device]
    partition_index: int
    def __init__(self, process_id: _Optional[int] = ..., devices: _Optional[_Iterable[_Union[LocalTopology.Device, _Mapping]]] = ..., partition_index: _Optional[int] = ...) -> None: ...

class GlobalTopology(_message.Message):
    __slots__ = ("processes",)
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    processes: _containers.RepeatedCompositeFieldContainer[LocalTopology]
    def __init__(self, processes: _Optional[_Iterable[_Union[LocalTopology, _Mapping]]] = ...) -> None: ...

class Version(_message.Message):
    __slots__ = ("protocol_version", "ifrt_serdes_version_number")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    IFRT_SERDES_VERSION_NUMBER_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    ifrt_serdes_version_number: int
    def __init__(self, protocol_version: _Optional[int] = ..., ifrt_serdes_version_number: _Optional[int] = ...) -> None: ...

class GetVersionRequest(_message.Message):
    __slots__ = ("min_version", "max_version")
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    MAX_VERSION_FIELD_NUMBER: _ClassVar[int]
    min_version: Version
    max_version: Version
    def __init__(self, min_version: _Optional[_Union[Version, _Mapping]] = ..., max_version: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class GetVersionResponse(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: Version
    def __init__(self, version: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class SessionMetadata(_message.Message):
    __slots__ = ("version", "initialization_data")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INITIALIZATION_DATA_FIELD_NUMBER: _ClassVar[int]
    version: Version
    initialization_data: AttributeMap
    def __init__(self, version: _Optional[_Union[Version, _Mapping]] = ..., initialization_data: _Optional[_Union[AttributeMap, _Mapping]] = ...) -> None: ...

class StoreMetadata(_message.Message):
    __slots__ = ("session_id", "handle", "buffer_size")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    BUFFER_SIZE_FIELD_NUMBER: _ClassVar[int]
    session_id: int
    handle: int
    buffer_size: int
    def __init__(self, session_id: _Optional[int] = ..., handle: _Optional[int] = ..., buffer_size: _Optional[int] = ...) -> None: ...

class ReadFromDiskRequest(_message.Message):
    __slots__ = ("metadata",)
    METADATA_FIELD_NUMBER: _ClassVar[int]
    metadata: StoreMetadata
    def __init__(self, metadata: _Optional[_Union[StoreMetadata, _Mapping]] = ...) -> None: ...

class HostBufferRequest(_message.Message):
    __slots__ = ("session_id", "handle")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    session_id: int
    handle: int
    def __init__(self, session_id: _Optional[int] = ..., handle: _Optional[int] = ...) -> None: ...

class HostBufferChunk(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("request_metadata", "init_request", "check_future_request", "make_array_from_host_buffer_request", "assemble_array_from_single_device_arrays_request", "copy_to_host_buffer_request", "disassemble_into_single_device_arrays_request", "check_value_ready_request", "delete_array_request", "is_array_deleted_request", "destruct_array_request", "compile_request", "loaded_executable_metadata_request", "loaded_executable_execute_request", "loaded_executable_delete_request", "loaded_executable_is_deleted_request", "loaded_executable_destruct_request", "get_default_device_assignment_request", "fully_replicated_shard_request", "loaded_host_callback_poll_request", "loaded_host_callback_return_request", "remap_arrays_request", "copy_arrays_request", "make_arrays_from_host_buffer_shards_request", "make_error_arrays_request", "get_default_layout_request", "loaded_executable_cost_analysis_request", "loaded_executable_human_readable_program_text_request", "loaded_executable_mpmd_metadata_request", "loaded_executable_mpmd_cost_analysis_request", "loaded_executable_fetch_execute_result_request", "reshard_arrays_request", "bitcast_arrays_request", "cancel_execution_request", "hash_values_request", "deserialize_loaded_executable_request")
    class Metadata(_message.Message):
        __slots__ = ("op_id", "user_context_id")
        OP_ID_FIELD_NUMBER: _ClassVar[int]
        USER_CONTEXT_ID_FIELD_NUMBER: _ClassVar[int]
        op_id: int
        user_context_id: int
        def __init__(self, op_id: _Optional[int] = ..., user_context_id: _Optional[int] = ...) -> None: ...
    REQUEST_METADATA_FIELD_NUMBER: _ClassVar[int]
    INIT_REQUEST_FIELD_NUMBER: _ClassVar[int]
    CHECK_FUTURE_REQUEST_FIELD_NUMBER: _ClassVar[int]
    MAKE_ARRAY_FROM_HOST_BUFFER_REQUEST_FIELD_NUMBER: _ClassVar[int]
    ASSEMBLE_ARRAY_FROM_SINGLE_DEVICE_ARRAYS_REQUEST_FIELD_NUMBER: _ClassVar[int]
    COPY_TO_HOST_BUFFER_REQUEST_FIELD_NUMBER: _ClassVar[int]
    DISASSEMBLE_INTO_SINGLE_DEVICE_ARRAYS_REQUEST_FIELD_NUMBER: _ClassVar[int]
    CHECK_VALUE_READY_REQUEST_FIELD_NUMBER: _ClassVar[int]
    DELETE_ARRAY_REQUEST_FIELD_NUMBER: _ClassVar[int]
    IS_ARRAY_DELETED_REQUEST_FIELD_NUMBER: _ClassVar[int]
    DESTRUCT_ARRAY_REQUEST_FIELD_NUMBER: _ClassVar[int]
    COMPILE_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_METADATA_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_EXECUTE_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_DELETE_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_IS_DELETED_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_DESTRUCT_REQUEST_FIELD_NUMBER: _ClassVar[int]
    GET_DEFAULT_DEVICE_ASSIGNMENT_REQUEST_FIELD_NUMBER: _ClassVar[int]
    FULLY_REPLICATED_SHARD_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LOADED_HOST_CALLBACK_POLL_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LOADED_HOST_CALLBACK_RETURN_REQUEST_FIELD_NUMBER: _ClassVar[int]
    REMAP_ARRAYS_REQUEST_FIELD_NUMBER: _ClassVar[int]
    COPY_ARRAYS_REQUEST_FIELD_NUMBER: _ClassVar[int]
    MAKE_ARRAYS_FROM_HOST_BUFFER_SHARDS_REQUEST_FIELD_NUMBER: _ClassVar[int]
    MAKE_ERROR_ARRAYS_REQUEST_FIELD_NUMBER: _ClassVar[int]
    GET_DEFAULT_LAYOUT_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_COST_ANALYSIS_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_HUMAN_READABLE_PROGRAM_TEXT_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_MPMD_METADATA_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_MPMD_COST_ANALYSIS_REQUEST_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_FETCH_EXECUTE_RESULT_REQUEST_FIELD_NUMBER: _ClassVar[int]
    RESHARD_ARRAYS_REQUEST_FIELD_NUMBER: _ClassVar[int]
    BITCAST_ARRAYS_REQUEST_FIELD_NUMBER: _ClassVar[int]
    CANCEL_EXECUTION_REQUEST_FIELD_NUMBER: _ClassVar[int]
    HASH_VALUES_REQUEST_FIELD_NUMBER: _ClassVar[int]
    DESERIALIZE_LOADED_EXECUTABLE_REQUEST_FIELD_NUMBER: _ClassVar[int]
    request_metadata: Request.Metadata
    init_request: Empty
    check_future_request: CheckFutureRequest
    make_array_from_host_buffer_request: MakeArrayRequest
    assemble_array_from_single_device_arrays_request: AssembleRequest
    copy_to_host_buffer_request: CopyToHostRequest
    disassemble_into_single_device_arrays_request: DisassembleRequest
    check_value_ready_request: CheckValueReadyRequest
    delete_array_request: DropArraysRequest
    is_array_deleted_request: ArrayHandle
    destruct_array_request: DropArraysRequest
    compile_request: CompileRequest
    loaded_executable_metadata_request: ExecutableHandle
    loaded_executable_execute_request: ExecuteRequest
    loaded_executable_delete_request: ExecutableHandle
    loaded_executable_is_deleted_request: ExecutableHandle
    loaded_executable_destruct_request: ExecutableHandle
    get_default_device_assignment_request: DeviceAssignmentRequest
    fully_replicated_shard_request: ReplicatedShardRequest
    loaded_host_callback_poll_request: Empty
    loaded_host_callback_return_request: Empty
    remap_arrays_request: RemapRequest
    copy_arrays_request: CopyArraysRequest
    make_arrays_from_host_buffer_shards_request: MakeShardedArraysRequest
    make_error_arrays_request: MakeErrorArraysRequest
    get_default_layout_request: DefaultLayoutRequest
    loaded_executable_cost_analysis_request: ExecutableHandle
    loaded_executable_human_readable_program_text_request: ExecutableHandle
    loaded_executable_mpmd_metadata_request: Empty
    loaded_executable_mpmd_cost_analysis_request: Empty
    loaded_executable_fetch_execute_result_request: ExecuteResultRequest
    reshard_arrays_request: RespecifyRequest
    bitcast_arrays_request: RespecifyRequest
    cancel_execution_request: Empty
    hash_values_request: Empty
    deserialize_loaded_executable_request: DeserializeRequest
    def __init__(self, request_metadata: _Optional[_Union[Request.Metadata, _Mapping]] = ..., init_request: _Optional[_Union[Empty, _Mapping]] = ..., check_future_request: _Optional[_Union[CheckFutureRequest, _Mapping]] = ..., make_array_from_host_buffer_request: _Optional[_Union[MakeArrayRequest, _Mapping]] = ..., assemble_array_from_single_device_arrays_request: _Optional[_Union[AssembleRequest, _Mapping]] = ..., copy_to_host_buffer_request: _Optional[_Union[CopyToHostRequest, _Mapping]] = ..., disassemble_into_single_device_arrays_request: _Optional[_Union[DisassembleRequest, _Mapping]] = ..., check_value_ready_request: _Optional[_Union[CheckValueReadyRequest, _Mapping]] = ..., delete_array_request: _Optional[_Union[DropArraysRequest, _Mapping]] = ..., is_array_deleted_request: _Optional[_Union[ArrayHandle, _Mapping]] = ..., destruct_array_request: _Optional[_Union[DropArraysRequest, _Mapping]] = ..., compile_request: _Optional[_Union[CompileRequest, _Mapping]] = ..., loaded_executable_metadata_request: _Optional[_Union[ExecutableHandle, _Mapping]] = ..., loaded_executable_execute_request: _Optional[_Union[ExecuteRequest, _Mapping]] = ..., loaded_executable_delete_request: _Optional[_Union[ExecutableHandle, _Mapping]] = ..., loaded_executable_is_deleted_request: _Optional[_Union[ExecutableHandle, _Mapping]] = ..., loaded_executable_destruct_request: _Optional[_Union[ExecutableHandle, _Mapping]] = ..., get_default_device_assignment_request: _Optional[_Union[DeviceAssignmentRequest, _Mapping]] = ..., fully_replicated_shard_request: _Optional[_Union[ReplicatedShardRequest, _Mapping]] = ..., loaded_host_callback_poll_request: _Optional[_Union[Empty, _Mapping]] = ..., loaded_host_callback_return_request: _Optional[_Union[Empty, _Mapping]] = ..., remap_arrays_request: _Optional[_Union[RemapRequest, _Mapping]] = ..., copy_arrays_request: _Optional[_Union[CopyArraysRequest, _Mapping]] = ..., make_arrays_from_host_buffer_shards_request: _Optional[_Union[MakeShardedArraysRequest, _Mapping]] = ..., make_error_arrays_request: _Optional[_Union[MakeErrorArraysRequest, _Mapping]] = ..., get_default_layout_request: _Optional[_Union[DefaultLayoutRequest, _Mapping]] = ..., loaded_executable_cost_analysis_request: _Optional[_Union[ExecutableHandle, _Mapping]] = ..., loaded_executable_human_readable_program_text_request: _Optional[_Union[ExecutableHandle, _Mapping]] = ..., loaded_executable_mpmd_metadata_request: _Optional[_Union[Empty, _Mapping]] = ..., loaded_executable_mpmd_cost_analysis_request: _Optional[_Union[Empty, _Mapping]] = ..., loaded_executable_fetch_execute_result_request: _Optional[_Union[ExecuteResultRequest, _Mapping]] = ..., reshard_arrays_request: _Optional[_Union[RespecifyRequest, _Mapping]] = ..., bitcast_arrays_request: _Optional[_Union[RespecifyRequest, _Mapping]] = ..., cancel_execution_request: _Optional[_Union[Empty, _Mapping]] = ..., hash_values_request: _Optional[_Union[Empty, _Mapping]] = ..., deserialize_loaded_executable_request: _Optional[_Union[DeserializeRequest, _Mapping]] = ...) -> None: ...

class Response(_message.Message):
    __slots__ = ("response_metadata", "init_response", "make_array_from_host_buffer_response", "delete_array_response", "is_array_deleted_response", "compile_response", "loaded_executable_metadata_response", "loaded_executable_execute_response", "loaded_executable_delete_response", "loaded_executable_is_deleted_response", "get_default_device_assignment_response", "get_default_layout_response", "loaded_executable_cost_analysis_response", "loaded_executable_human_readable_program_text_response", "deserialize_loaded_executable_response")
    class Metadata(_message.Message):
        __slots__ = ("op_id", "status", "seq_num", "destroyed_user_context_ids")
        OP_ID_FIELD_NUMBER: _ClassVar[int]
        STATUS_FIELD_NUMBER: _ClassVar[int]
        SEQ_NUM_FIELD_NUMBER: _ClassVar[int]
        DESTROYED_USER_CONTEXT_IDS_FIELD_NUMBER: _ClassVar[int]
        op_id: int
        status: Status
        seq_num: int
        destroyed_user_context_ids: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, op_id: _Optional[int] = ..., status: _Optional[_Union[Status, _Mapping]] = ..., seq_num: _Optional[int] = ..., destroyed_user_context_ids: _Optional[_Iterable[int]] = ...) -> None: ...
    RESPONSE_METADATA_FIELD_NUMBER: _ClassVar[int]
    INIT_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    MAKE_ARRAY_FROM_HOST_BUFFER_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    DELETE_ARRAY_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    IS_ARRAY_DELETED_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    COMPILE_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_METADATA_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_EXECUTE_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_DELETE_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_IS_DELETED_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    GET_DEFAULT_DEVICE_ASSIGNMENT_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    GET_DEFAULT_LAYOUT_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_COST_ANALYSIS_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    LOADED_EXECUTABLE_HUMAN_READABLE_PROGRAM_TEXT_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    DESERIALIZE_LOADED_EXECUTABLE_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    response_metadata: Response.Metadata
    init_response: InitResponse
    make_array_from_host_buffer_response: ArrayHandle
    delete_array_response: DeleteArrayResponse
    is_array_deleted_response: IsArrayDeletedResponse
    compile_response: CompileResponse
    loaded_executable_metadata_response: MetadataResponse
    loaded_executable_execute_response: ExecuteResponse
    loaded_executable_delete_response: CheckFutureRequest
    loaded_executable_is_deleted_response: IsExecutableDeletedResponse
    get_default_device_assignment_response: DeviceAssignmentResponse
    get_default_layout_response: DefaultLayoutResponse
    loaded_executable_cost_analysis_response: CostAnalysisResponse
    loaded_executable_human_readable_program_text_response: ProgramTextResponse
    deserialize_loaded_executable_response: DeserializeResponse
    def __init__(self, response_metadata: _Optional[_Union[Response.Metadata, _Mapping]] = ..., init_response: _Optional[_Union[InitResponse, _Mapping]] = ..., make_array_from_host_buffer_response: _Optional[_Union[ArrayHandle, _Mapping]] = ..., delete_array_response: _Optional[_Union[DeleteArrayResponse, _Mapping]] = ..., is_array_deleted_response: _Optional[_Union[IsArrayDeletedResponse, _Mapping]] = ..., compile_response: _Optional[_Union[CompileResponse, _Mapping]] = ..., loaded_executable_metadata_response: _Optional[_Union[MetadataResponse, _Mapping]] = ..., loaded_executable_execute_response: _Optional[_Union[ExecuteResponse, _Mapping]] = ..., loaded_executable_delete_response: _Optional[_Union[CheckFutureRequest, _Mapping]] = ..., loaded_executable_is_deleted_response: _Optional[_Union[IsExecutableDeletedResponse, _Mapping]] = ..., get_default_device_assignment_response: _Optional[_Union[DeviceAssignmentResponse, _Mapping]] = ..., get_default_layout_response: _Optional[_Union[DefaultLayoutResponse, _Mapping]] = ..., loaded_executable_cost_analysis_response: _Optional[_Union[CostAnalysisResponse, _Mapping]] = ..., loaded_executable_human_readable_program_text_response: _Optional[_Union[ProgramTextResponse, _Mapping]] = ..., deserialize_loaded_executable_response: _Optional[_Union[DeserializeResponse, _Mapping]] = ...) -> None: ...

class InitResponse(_message.Message):
    __slots__ = ("platform_name", "platform_version", "platform_id", "runtime_type", "all_devices", "addressable_device_ids", "session_id", "memories", "primary_device_ids", "client_attributes")
    class Device(_message.Message):
        __slots__ = ("id", "local_hardware_id", "device_kind", "debug_string", "to_string", "default_memory_id", "memory_ids", "local_device_id", "attributes", "platform_name")
        ID_FIELD_NUMBER: _ClassVar[int]
        LOCAL_HARDWARE_ID_FIELD_NUMBER: _ClassVar[int]
        DEVICE_KIND_FIELD_NUMBER: _ClassVar[int]
        DEBUG_STRING_FIELD_NUMBER: _ClassVar[int]
        TO_STRING_FIELD_NUMBER: _ClassVar[int]
        DEFAULT_MEMORY_ID_FIELD_NUMBER: _ClassVar[int]
        MEMORY_IDS_FIELD_NUMBER: _ClassVar[int]
        LOCAL_DEVICE_ID_FIELD_NUMBER: _ClassVar[int]
        ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
        PLATFORM_NAME_FIELD_NUMBER: _ClassVar[int]
        id: int
        local_hardware_id: int
        device_kind: str
        debug_string: str
        to_string: str
        default_memory_id: int
        memory_ids: _containers.RepeatedScalarFieldContainer[int]
        local_device_id: int
        attributes: AttributeMap
        platform_name: str
        def __init__(self, id: _Optional[int] = ..., local_hardware_id: _Optional[int] = ..., device_kind: _Optional[str] = ..., debug_string: _Optional[str] = ..., to_string: _Optional[str] = ..., default_memory_id: _Optional[int] = ..., memory_ids: _Optional[_Iterable[int]] = ..., local_device_id: _Optional[int] = ..., attributes: _Optional[_Union[AttributeMap, _Mapping]] = ..., platform_name: _Optional[str] = ...) -> None: ...
    class Memory(_message.Message):
        __slots__ = ("id", "memory_space_kind", "device_ids", "debug_string", "to_string", "kind_id")
        ID_FIELD_NUMBER: _ClassVar[int]
        MEMORY_SPACE_KIND_FIELD_NUMBER: _ClassVar[int]
        DEVICE_IDS_FIELD_NUMBER: _ClassVar[int]
        DEBUG_STRING_FIELD_NUMBER: _ClassVar[int]
        TO_STRING_FIELD_NUMBER: _ClassVar[int]
        KIND_ID_FIELD_NUMBER: _ClassVar[int]
        id: int
        memory_space_kind: str
        device_ids: _containers.RepeatedScalarFieldContainer[int]
        debug_string: str
        to_string: str
        kind_id: int
        def __init__(self, id: _Optional[int] = ..., memory_space_kind: _Optional[str] = ..., device_ids: _Optional[_Iterable[int]] = ..., debug_string: _Optional[str] = ..., to_string: _Optional[str] = ..., kind_id: _Optional[int] = ...) -> None: ...
    PLATFORM_NAME_FIELD_NUMBER: _ClassVar[int]
    PLATFORM_VERSION_FIELD_NUMBER: _ClassVar[int]
    PLATFORM_ID_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_TYPE_FIELD_NUMBER: _ClassVar[int]
    ALL_DEVICES_FIELD_NUMBER: _ClassVar[int]
    ADDRESSABLE_DEVICE_IDS_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    MEMORIES_FIELD_NUMBER: _ClassVar[int]
    PRIMARY_DEVICE_IDS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    platform_name: str
    platform_version: str
    platform_id: int
    runtime_type: str
    all_devices: _containers.RepeatedCompositeFieldContainer[InitResponse.Device]
    addressable_device_ids: _containers.RepeatedScalarFieldContainer[int]
    session_id: int
    memories: _containers.RepeatedCompositeFieldContainer[InitResponse.Memory]
    primary_device_ids: _containers.RepeatedScalarFieldContainer[int]
    client_attributes: AttributeMap
    def __init__(self, platform_name: _Optional[str] = ..., platform_version: _Optional[str] = ..., platform_id: _Optional[int] = ..., runtime_type: _Optional[str] = ..., all_devices: _Optional[_Iterable[_Union[InitResponse.Device, _Mapping]]] = ..., addressable_device_ids: _Optional[_Iterable[int]] = ..., session_id: _Optional[int] = ..., memories: _Optional[_Iterable[_Union[InitResponse.Memory, _Mapping]]] = ..., primary_device_ids: _Optional[_Iterable[int]] = ..., client_attributes: _Optional[_Union[AttributeMap, _Mapping]] = ...) -> None: ...

class DeviceAssignmentRequest(_message.Message):
    __slots__ = ("num_replicas", "num_partitions")
    NUM_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    NUM_PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    num_replicas: int
    num_partitions: int
    def __init__(self, num_replicas: _Optional[int] = ..., num_partitions: _Optional[int] = ...) -> None: ...

class DeviceAssignmentResponse(_message.Message):
    __slots__ = ("device_assignment",)
    DEVICE_ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    device_assignment: DeviceAssignment
    def __init__(self, device_assignment: _Optional[_Union[DeviceAssignment, _Mapping]] = ...) -> None: ...

class DefaultLayoutRequest(_message.Message):
    __slots__ = ("dtype", "dims", "device_id", "memory_kind")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_ID_FIELD_NUMBER: _ClassVar[int]
    MEMORY_KIND_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    dims: _containers.RepeatedScalarFieldContainer[int]
    device_id: int
    memory_kind: str
    def __init__(self, dtype: _Optional[_Union[DType, _Mapping]] = ..., dims: _Optional[_Iterable[int]] = ..., device_id: _Optional[int] = ..., memory_kind: _Optional[str] = ...) -> None: ...

class DefaultLayoutResponse(_message.Message):
    __slots__ = ("serialized_pjrt_layout",)
    SERIALIZED_PJRT_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    serialized_pjrt_layout: bytes
    def __init__(self, serialized_pjrt_layout: _Optional[bytes] = ...) -> None: ...

class CheckFutureRequest(_message.Message):
    __slots__ = ("future_handle",)
    FUTURE_HANDLE_FIELD_NUMBER: _ClassVar[int]
    future_handle: int
    def __init__(self, future_handle: _Optional[int] = ...) -> None: ...

class CheckValueReadyRequest(_message.Message):
    __slots__ = ("value_handles",)
    VALUE_HANDLES_FIELD_NUMBER: _ClassVar[int]
    value_handles: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, value_handles: _Optional[_Iterable[int]] = ...) -> None: ...

class ArrayHandle(_message.Message):
    __slots__ = ("array_handle",)
    ARRAY_HANDLE_FIELD_NUMBER: _ClassVar[int]
    array_handle: int
    def __init__(self, array_handle: _Optional[int] = ...) -> None: ...

class MakeArrayRequest(_message.Message):
    __slots__ = ("dtype", "shape", "sharding", "host_buffer_handle", "byte_strides", "array_handle", "layout")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SHARDING_FIELD_NUMBER: _ClassVar[int]
    HOST_BUFFER_HANDLE_FIELD_NUMBER: _ClassVar[int]
    BYTE_STRIDES_FIELD_NUMBER: _ClassVar[int]
    ARRAY_HANDLE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: Shape
    sharding: Sharding
    host_buffer_handle: int
    byte_strides: ByteStrides
    array_handle: int
    layout: Layout
    def __init__(self, dtype: _Optional[_Union[DType, _Mapping]] = ..., shape: _Optional[_Union[Shape, _Mapping]] = ..., sharding: _Optional[_Union[Sharding, _Mapping]] = ..., host_buffer_handle: _Optional[int] = ..., byte_strides: _Optional[_Union[ByteStrides, _Mapping]] = ..., array_handle: _Optional[int] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ...) -> None: ...

class MakeShardedArraysRequest(_message.Message):
    __slots__ = ("specs", "array_handles")
    class HostBuffer(_message.Message):
        __slots__ = ("dtype", "shape", "host_buffer_handle", "byte_strides")
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        HOST_BUFFER_HANDLE_FIELD_NUMBER: _ClassVar[int]
        BYTE_STRIDES_FIELD_NUMBER: _ClassVar[int]
        dtype: DType
        shape: Shape
        host_buffer_handle: int
        byte_strides: ByteStrides
        def __init__(self, dtype: _Optional[_Union[DType, _Mapping]] = ..., shape: _Optional[_Union[Shape, _Mapping]] = ..., host_buffer_handle: _Optional[int] = ..., byte_strides: _Optional[_Union[ByteStrides, _Mapping]] = ...) -> None: ...
    class ShardIndices(_message.Message):
        __slots__ = ("indices",)
        INDICES_FIELD_NUMBER: _ClassVar[int]
        indices: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, indices: _Optional[_Iterable[int]] = ...) -> None: ...
    class Spec(_message.Message):
        __slots__ = ("addressable_shard_indices", "host_buffers", "array_spec")
        ADDRESSABLE_SHARD_INDICES_FIELD_NUMBER: _ClassVar[int]
        HOST_BUFFERS_FIELD_NUMBER: _ClassVar[int]
        ARRAY_SPEC_FIELD_NUMBER: _ClassVar[int]
        addressable_shard_indices: _containers.RepeatedCompositeFieldContainer[MakeShardedArraysRequest.ShardIndices]
        host_buffers: _containers.RepeatedCompositeFieldContainer[MakeShardedArraysRequest.HostBuffer]
        array_spec: ArraySpec
        def __init__(self, addressable_shard_indices: _Optional[_Iterable[_Union[MakeShardedArraysRequest.ShardIndices, _Mapping]]] = ..., host_buffers: _Optional[_Iterable[_Union[MakeShardedArraysRequest.HostBuffer, _Mapping]]] = ..., array_spec: _Optional[_Union[ArraySpec, _Mapping]] = ...) -> None: ...
    SPECS_FIELD_NUMBER: _ClassVar[int]
    ARRAY_HANDLES_FIELD_NUMBER: _ClassVar[int]
    specs: _containers.RepeatedCompositeFieldContainer[MakeShardedArraysRequest.Spec]
    array_handles: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, specs: _Optional[_Iterable[_Union[MakeShardedArraysRequest.Spec, _Mapping]]] = ..., array_handles: _Optional[_Iterable[int]] = ...) -> None: ...

class MakeErrorArraysRequest(_message.Message):
    __slots__ = ("error", "array_specs", "array_handles")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    ARRAY_SPECS_FIELD_NUMBER: _ClassVar[int]
    ARRAY_HANDLES_FIELD_NUMBER: _ClassVar[int]
    error: Status
    array_specs: _containers.RepeatedCompositeFieldContainer[ArraySpec]
    array_handles: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, error: _Optional[_Union[Status, _Mapping]] = ..., array_specs: _Optional[_Iterable[_Union[ArraySpec, _Mapping]]] = ..., array_handles: _Optional[_Iterable[int]] = ...) -> None: ...

class AssembleRequest(_message.Message):
    __slots__ = ("shape", "sharding", "single_device_array_handles", "copy_semantics", "result_handle")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SHARDING_FIELD_NUMBER: _ClassVar[int]
    SINGLE_DEVICE_ARRAY_HANDLES_FIELD_NUMBER: _ClassVar[int]
    COPY_SEMANTICS_FIELD_NUMBER: _ClassVar[int]
    RESULT_HANDLE_FIELD_NUMBER: _ClassVar[int]
    shape: Shape
    sharding: Sharding
    single_device_array_handles: _containers.RepeatedScalarFieldContainer[int]
    copy_semantics: int
    result_handle: int
    def __init__(self, shape: _Optional[_Union[Shape, _Mapping]] = ..., sharding: _Optional[_Union[Sharding, _Mapping]] = ..., single_device_array_handles: _Optional[_Iterable[int]] = ..., copy_semantics: _Optional[int] = ..., result_handle: _Optional[int] = ...) -> None: ...

class DisassembleRequest(_message.Message):
    __slots__ = ("array_handle", "copy_semantics", "result_handles")
    ARRAY_HANDLE_FIELD_NUMBER: _ClassVar[int]
    COPY_SEMANTICS_FIELD_NUMBER: _ClassVar[int]
    RESULT_HANDLES_FIELD_NUMBER: _ClassVar[int]
    array_handle: int
    copy_semantics: int
    result_handles: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, array_handle: _Optional[int] = ..., copy_semantics: _Optional[int] = ..., result_handles: _Optional[_Iterable[int]] = ...) -> None: ...

class ReplicatedShardRequest(_message.Message):
    __slots__ = ("array_handle", "copy_semantics", "result_handle")
    ARRAY_HANDLE_FIELD_NUMBER: _ClassVar[int]
    COPY_SEMANTICS_FIELD_NUMBER: _ClassVar[int]
    RESULT_HANDLE_FIELD_NUMBER: _ClassVar[int]
    array_handle: int
    copy_semantics: int
    result_handle: int
    def __init__(self, array_handle: _Optional[int] = ..., copy_semantics: _Optional[int] = ..., result_handle: _Optional[int] = ...) -> None: ...

class CopyArraysRequest(_message.Message):
    __slots__ = ("array_handles", "device_ids", "memory_kind", "copy_semantics", "result_handles")
    ARRAY_HANDLES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_IDS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_KIND_FIELD_NUMBER: _ClassVar[int]
    COPY_SEMANTICS_FIELD_NUMBER: _ClassVar[int]
    RESULT_HANDLES_FIELD_NUMBER: _ClassVar[int]
    array_handles: _containers.RepeatedScalarFieldContainer[int]
    device_ids: _containers.RepeatedScalarFieldContainer[int]
    memory_kind: str
    copy_semantics: int
    result_handles: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, array_handles: _Optional[_Iterable[int]] = ..., device_ids: _Optional[_Iterable[int]] = ..., memory_kind: _Optional[str] = ..., copy_semantics: _Optional[int] = ..., result_handles: _Optional[_Iterable[int]] = ...) -> None: ...

class RemapRequest(_message.Message):
    __slots__ = ("plan", "array_handles", "copy_semantics", "result_handles")
    PLAN_FIELD_NUMBER: _ClassVar[int]
    ARRAY_HANDLES_FIELD_NUMBER: _ClassVar[int]
    COPY_SEMANTICS_FIELD_NUMBER: _ClassVar[int]
    RESULT_HANDLES_FIELD_NUMBER: _ClassVar[int]
    plan: RemapPlan
    array_handles: _containers.RepeatedScalarFieldContainer[int]
    copy_semantics: int
    result_handles: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, plan: _Optional[_Union[RemapPlan, _Mapping]] = ..., array_handles: _Optional[_Iterable[int]] = ..., copy_semantics: _Optional[int] = ..., result_handles: _Optional[_Iterable[int]] = ...) -> None: ...

class RespecifyRequest(_message.Message):
    __slots__ = ("array_handles", "array_specs", "copy_semantics", "result_handles")
    ARRAY_HANDLES_FIELD_NUMBER: _ClassVar[int]
    ARRAY_SPECS_FIELD_NUMBER: _ClassVar[int]
    COPY_SEMANTICS_FIELD_NUMBER: _ClassVar[int]
    RESULT_HANDLES_FIELD_NUMBER: _ClassVar[int]
    array_handles: _containers.RepeatedScalarFieldContainer[int]
    array_specs: _containers.RepeatedCompositeFieldContainer[ArraySpec]
    copy_semantics: int
    result_handles: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, array_handles: _Optional[_Iterable[int]] = ..., array_specs: _Optional[_Iterable[_Union[ArraySpec, _Mapping]]] = ..., copy_semantics: _Optional[int] = ..., result_handles: _Optional[_Iterable[int]] = ...) -> None: ...

class CopyToHostRequest(_message.Message):
    __slots__ = ("host_buffer_handle", "array_handle", "byte_strides")
    HOST_BUFFER_HANDLE_FIELD_NUMBER: _ClassVar[int]
    ARRAY_HANDLE_FIELD_NUMBER: _ClassVar[int]
    BYTE_STRIDES_FIELD_NUMBER: _ClassVar[int]
    host_buffer_handle: int
    array_handle: int
    byte_strides: ByteStrides
    def __init__(self, host_buffer_handle: _Optional[int] = ..., array_handle: _Optional[int] = ..., byte_strides: _Optional[_Union[ByteStrides, _Mapping]] = ...) -> None: ...

class DropArraysRequest(_message.Message):
    __slots__ = ("array_handle",)
    ARRAY_HANDLE_FIELD_NUMBER: _ClassVar[int]
    array_handle: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, array_handle: _Optional[_Iterable[int]] = ...) -> None: ...

class DeleteArrayResponse(_message.Message):
    __slots__ = ("deletion_future_handle",)
    DELETION_FUTURE_HANDLE_FIELD_NUMBER: _ClassVar[int]
    deletion_future_handle: int
    def __init__(self, deletion_future_handle: _Optional[int] = ...) -> None: ...

class IsArrayDeletedResponse(_message.Message):
    __slots__ = ("deleted",)
    DELETED_FIELD_NUMBER: _ClassVar[int]
    deleted: bool
    def __init__(self, deleted: bool = ...) -> None: ...

class ExecutableHandle(_message.Message):
    __slots__ = ("loaded_executable_handle",)
    LOADED_EXECUTABLE_HANDLE_FIELD_NUMBER: _ClassVar[int]
    loaded_executable_handle: int
    def __init__(self, loaded_executable_handle: _Optional[int] = ...) -> None: ...

class CompileRequest(_message.Message):
    __slots__ = ("program", "compile_options", "host_callbacks")
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    COMPILE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    HOST_CALLBACKS_FIELD_NUMBER: _ClassVar[int]
    program: Serialized
    compile_options: Serialized
    host_callbacks: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, program: _Optional[_Union[Serialized, _Mapping]] = ..., compile_options: _Optional[_Union[Serialized, _Mapping]] = ..., host_callbacks: _Optional[_Iterable[bytes]] = ...) -> None: ...

class CompileResponse(_message.Message):
    __slots__ = ("loaded_executable_handle", "name", "num_devices", "addressable_device_ids", "fingerprint_value", "ready_future_handle", "device_ids")
    LOADED_EXECUTABLE_HANDLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUM_DEVICES_FIELD_NUMBER: _ClassVar[int]
    ADDRESSABLE_DEVICE_IDS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_VALUE_FIELD_NUMBER: _ClassVar[int]
    READY_FUTURE_HANDLE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_IDS_FIELD_NUMBER: _ClassVar[int]
    loaded_executable_handle: int
    name: str
    num_devices: int
    addressable_device_ids: _containers.RepeatedScalarFieldContainer[int]
    fingerprint_value: bytes
    ready_future_handle: int
    device_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, loaded_executable_handle: _Optional[int] = ..., name: _Optional[str] = ..., num_devices: _Optional[int] = ..., addressable_device_ids: _Optional[_Iterable[int]] = ..., fingerprint_value: _Optional[bytes] = ..., ready_future_handle: _Optional[int] = ..., device_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class DeserializeRequest(_message.Message):
    __slots__ = ("serialized_executable_handle", "device_ids")
    SERIALIZED_EXECUTABLE_HANDLE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_IDS_FIELD_NUMBER: _ClassVar[int]
    serialized_executable_handle: int
    device_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, serialized_executable_handle: _Optional[int] = ..., device_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class DeserializeResponse(_message.Message):
    __slots__ = ("compile_response",)
    COMPILE_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    compile_response: CompileResponse
    def __init__(self, compile_response: _Optional[_Union[CompileResponse, _Mapping]] = ...) -> None: ...

class MetadataResponse(_message.Message):
    __slots__ = ("parameter_shardings", "output_shardings", "output_memory_kinds", "parameter_layouts_list", "output_layouts_list", "donated_input_indices", "compiled_memory_stats", "size_of_generated_code_in_bytes")
    class Shardings(_message.Message):
        __slots__ = ("shardings",)
        SHARDINGS_FIELD_NUMBER: _ClassVar[int]
        shardings: _containers.RepeatedCompositeFieldContainer[OpSharding]
        def __init__(self, shardings: _Optional[_Iterable[_Union[OpSharding, _Mapping]]] = ...) -> None: ...
    class Layouts(_message.Message):
        __slots__ = ("layouts",)
        LAYOUTS_FIELD_NUMBER: _ClassVar[int]
        layouts: _containers.RepeatedCompositeFieldContainer[XlaLayout]
        def __init__(self, layouts: _Optional[_Iterable[_Union[XlaLayout, _Mapping]]] = ...) -> None: ...
    class MemoryKinds(_message.Message):
        __slots__ = ("memory_kinds",)
        MEMORY_KINDS_FIELD_NUMBER: _ClassVar[int]
        memory_kinds: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, memory_kinds: _Optional[_Iterable[str]] = ...) -> None: ...
    class OutputMemoryKinds(_message.Message):
        __slots__ = ("memory_kind_lists",)
        MEMORY_KIND_LISTS_FIELD_NUMBER: _ClassVar[int]
        memory_kind_lists: _containers.RepeatedCompositeFieldContainer[MetadataResponse.MemoryKinds]
        def __init__(self, memory_kind_lists: _Optional[_Iterable[_Union[MetadataResponse.MemoryKinds, _Mapping]]] = ...) -> None: ...
    class Donated(_message.Message):
        __slots__ = ("donated_input_indices",)
        DONATED_INPUT_INDICES_FIELD_NUMBER: _ClassVar[int]
        donated_input_indices: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, donated_input_indices: _Optional[_Iterable[int]] = ...) -> None: ...
    PARAMETER_SHARDINGS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SHARDINGS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_MEMORY_KINDS_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_LAYOUTS_LIST_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_LAYOUTS_LIST_FIELD_NUMBER: _ClassVar[int]
    DONATED_INPUT_INDICES_FIELD_NUMBER: _ClassVar[int]
    COMPILED_MEMORY_STATS_FIELD_NUMBER: _ClassVar[int]
    SIZE_OF_GENERATED_CODE_IN_BYTES_FIELD_NUMBER: _ClassVar[int]
    parameter_shardings: MetadataResponse.Shardings
    output_shardings: MetadataResponse.Shardings
    output_memory_kinds: MetadataResponse.OutputMemoryKinds
    parameter_layouts_list: MetadataResponse.Layouts
    output_layouts_list: MetadataResponse.Layouts
    donated_input_indices: MetadataResponse.Donated
    compiled_memory_stats: CompiledMemoryStats
    size_of_generated_code_in_bytes: int
    def __init__(self, parameter_shardings: _Optional[_Union[MetadataResponse.Shardings, _Mapping]] = ..., output_shardings: _Optional[_Union[MetadataResponse.Shardings, _Mapping]] = ..., output_memory_kinds: _Optional[_Union[MetadataResponse.OutputMemoryKinds, _Mapping]] = ..., parameter_layouts_list: _Optional[_Union[MetadataResponse.Layouts, _Mapping]] = ..., output_layouts_list: _Optional[_Union[MetadataResponse.Layouts, _Mapping]] = ..., donated_input_indices: _Optional[_Union[MetadataResponse.Donated, _Mapping]] = ..., compiled_memory_stats: _Optional[_Union[CompiledMemoryStats, _Mapping]] = ..., size_of_generated_code_in_bytes: _Optional[int] = ...) -> None: ...

class CostAnalysisResponse(_message.Message):
    __slots__ = ("attributes",)
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    attributes: AttributeMap
    def __init__(self, attributes: _Optional[_Union[AttributeMap, _Mapping]] = ...) -> None: ...

class ProgramTextResponse(_message.Message):
    __slots__ = ("human_readable_program_text",)
    HUMAN_READABLE_PROGRAM_TEXT_FIELD_NUMBER: _ClassVar[int]
    human_readable_program_text: str
    def __init__(self, human_readable_program_text: _Optional[str] = ...) -> None: ...

class IsExecutableDeletedResponse(_message.Message):
    __slots__ = ("is_deleted",)
    IS_DELETED_FIELD_NUMBER: _ClassVar[int]
    is_deleted: bool
    def __init__(self, is_deleted: bool = ...) -> None: ...

class ExecuteRequest(_message.Message):
    __slots__ = ("loaded_executable_handle", "args_handles", "execute_options", "result_array_handle", "result_status_handle")
    class Options(_message.Message):
        __slots__ = ("non_donatable_input_indices", "fill_status", "execution_stream_id")
        NON_DONATABLE_INPUT_INDICES_FIELD_NUMBER: _ClassVar[int]
        FILL_STATUS_FIELD_NUMBER: _ClassVar[int]
        EXECUTION_STREAM_ID_FIELD_NUMBER: _ClassVar[int]
        non_donatable_input_indices: _containers.RepeatedScalarFieldContainer[int]
        fill_status: bool
        execution_stream_id: int
        def __init__(self, non_donatable_input_indices: _Optional[_Iterable[int]] = ..., fill_status: bool = ..., execution_stream_id: _Optional[int] = ...) -> None: ...
    LOADED_EXECUTABLE_HANDLE_FIELD_NUMBER: _ClassVar[int]
    ARGS_HANDLES_FIELD_NUMBER: _ClassVar[int]
    EXECUTE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    RESULT_ARRAY_HANDLE_FIELD_NUMBER: _ClassVar[int]
    RESULT_STATUS_HANDLE_FIELD_NUMBER: _ClassVar[int]
    loaded_executable_handle: int
    args_handles: _containers.RepeatedScalarFieldContainer[int]
    execute_options: ExecuteRequest.Options
    result_array_handle: _containers.RepeatedScalarFieldContainer[int]
    result_status_handle: int
    def __init__(self, loaded_executable_handle: _Optional[int] = ..., args_handles: _Optional[_Iterable[int]] = ..., execute_options: _Optional[_Union[ExecuteRequest.Options, _Mapping]] = ..., result_array_handle: _Optional[_Iterable[int]] = ..., result_status_handle: _Optional[int] = ...) -> None: ...

class ExecuteResponse(_message.Message):
    __slots__ = ("status_handle", "outputs")
    class Output(_message.Message):
        __slots__ = ("dtype", "shape", "sharding", "array_handle")
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        SHARDING_FIELD_NUMBER: _ClassVar[int]
        ARRAY_HANDLE_FIELD_NUMBER: _ClassVar[int]
        dtype: DType
        shape: Shape
        sharding: Sharding
        array_handle: int
        def __init__(self, dtype: _Optional[_Union[DType, _Mapping]] = ..., shape: _Optional[_Union[Shape, _Mapping]] = ..., sharding: _Optional[_Union[Sharding, _Mapping]] = ..., array_handle: _Optional[int] = ...) -> None: ...
    STATUS_HANDLE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    status_handle: int
    outputs: _containers.RepeatedCompositeFieldContainer[ExecuteResponse.Output]
    def __init__(self, status_handle: _Optional[int] = ..., outputs: _Optional[_Iterable[_Union[ExecuteResponse.Output, _Mapping]]] = ...) -> None: ...

class ExecuteResultRequest(_message.Message):
    __slots__ = ("result_status_handle",)
    RESULT_STATUS_HANDLE_FIELD_NUMBER: _ClassVar[int]
    result_status_handle: int
    def __init__(self, result_status_handle: _Optional[int] = ...) -> None: ...
