from byways.ifrt import ifrt_pb2 as _ifrt_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CustomCallProgram(_message.Message):
    __slots__ = ("type", "name", "serialized_program_text", "devices", "input_specs", "output_specs")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SERIALIZED_PROGRAM_TEXT_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    INPUT_SPECS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SPECS_FIELD_NUMBER: _ClassVar[int]
    type: str
    name: str
    serialized_program_text: bytes
    devices: _ifrt_pb2.DeviceList
    input_specs: _containers.RepeatedCompositeFieldContainer[_ifrt_pb2.ArraySpec]
    output_specs: _containers.RepeatedCompositeFieldContainer[_ifrt_pb2.ArraySpec]
    def __init__(self, type: _Optional[str] = ..., name: _Optional[str] = ..., serialized_program_text: _Optional[bytes] = ..., devices: _Optional[_Union[_ifrt_pb2.DeviceList, _Mapping]] = ..., input_specs: _Optional[_Iterable[_Union[_ifrt_pb2.ArraySpec, _Mapping]]] = ..., output_specs: _Optional[_Iterable[_Union[_ifrt_pb2.ArraySpec, _Mapping]]] = ...) -> None: ...
