"""The parts of XLA's `HloModuleProto` that the pass reads or writes.

Protobuf keeps the fields that are not listed here, so they return to XLA unchanged. The numbers are
those of xla/service/hlo.proto and xla/xla_data.proto.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any  # the classes are made at run time

# A type in a list is repeated, and a dict is a map.
_MESSAGES: dict[str, dict[str, tuple[int, Any]]] = {
    "Module": {
        "name": (1, "string"),
        "computations": (3, ["Computation"]),
        "host_program_shape": (4, "ProgramShape"),
        "entry_computation_id": (6, "int64"),
        "schedule": (7, "Schedule"),
        "input_output_alias": (8, "Donations"),
        "spmd_parameters_shardings": (14, ["Sharding"]),
        "stack_frame_index": (17, "StackFrameIndex"),
        "frontend_attributes": (19, "Attributes"),
        "payloads": (22, ["bytes"]),
    },
    "Computation": {
        "name": (1, "string"),
        "instructions": (2, ["Instruction"]),
        "program_shape": (4, "ProgramShape"),
        "id": (5, "int64"),
        "root_id": (6, "int64"),
        "execution_thread": (8, "string"),
    },
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "metadata": (7, "Metadata"),
        "literal": (8, "bytes"),
        "parameter_number": (9, "int64"),
        "fusion_kind": (11, "string"),
        "tuple_index": (13, "int64"),
        "dimensions": (14, ["int64"]),
        "slice_dimensions": (17, ["Slice"]),
        "channel_id": (26, "int64"),
        "custom_call_target": (28, "string"),
        "dot_dimension_numbers": (30, "DotDimensions"),
        "id": (35, "int64"),
        "operand_ids": (36, ["int64"]),
        "control_predecessor_ids": (37, ["int64"]),
        "called_computation_ids": (38, ["int64"]),
        "backend_config": (43, "bytes"),
        "replica_groups": (49, ["Group"]),
        "precision_config": (51, "Precision"),
        "source_target_pairs": (52, ["Pair"]),
        "constrain_layout": (56, "bool"),
        "operand_shapes_with_layout": (57, ["Shape"]),
        "comparison_direction": (63, "string"),
        "custom_call_has_side_effect": (65, "bool"),
        "frontend_attributes": (68, "Attributes"),
        "use_global_device_ids": (71, "bool"),
        "comparison_type": (72, "string"),
        "output_operand_aliasing": (74, ["Alias"]),
        "custom_call_api_version": (77, "int32"),
        "async_execution_thread": (79, "string"),
        "group_list": (87, "GroupList"),
        "result_accuracy": (91, "bytes"),
        "iota_groups": (92, "IotaGroups"),
        "mesh_groups": (93, "MeshGroups"),
        "backend_config_payload": (99, "Payload"),
        "comparison_order": (102, "string"),
    },
    "Shape": {
        "element_type": (2, "int32"),
        "dimensions": (3, ["int64"]),
        "tuple_shapes": (4, ["Shape"]),
        "layout": (5, "Layout"),
        "is_dynamic_dimension": (6, ["bool"]),
    },
    "Layout": {
        "minor_to_major": (1, ["int64"]),
        "tiles": (6, ["bytes"]),
        "memory_space": (8, "int64"),
    },
    "ProgramShape": {
        "parameters": (1, ["Shape"]),
        "result": (2, "Shape"),
        "parameter_names": (3, ["string"]),
    },
    "Alias": {
        "output_shape_index": (1, ["int64"]),
        "operand_index": (2, "int64"),
        "operand_shape_index": (3, ["int64"]),
    },
    "Donations": {"entries": (1, ["Donation"])},
    "Donation": {
        "output_shape_index": (1, ["int64"]),
        "parameter_number": (2, "int64"),
        "parameter_shape_index": (3, ["int64"]),
    },
    "Literal": {
        "shape": (1, "Shape"),
        "s32s": (4, ["int32"]),
        "s64s": (5, ["int64"]),
        "u32s": (6, ["uint32"]),
        "u64s": (7, ["uint64"]),
        "f32s": (8, ["float"]),
        "f16s": (11, "bytes"),
        "bf16s": (13, "bytes"),
    },
    "Attributes": {"map": (1, {"string": "string"})},
    "Slice": {"start": (1, "int64"), "limit": (2, "int64"), "stride": (3, "int64")},
    "DotDimensions": {
        "lhs_contracting_dimensions": (1, ["int64"]),
        "rhs_contracting_dimensions": (2, ["int64"]),
        "lhs_batch_dimensions": (3, ["int64"]),
    },
    "Precision": {"algorithm": (2, "int32")},
    "Payload": {"value": (1, "bytes"), "id": (2, "int64")},
    "Schedule": {"sequences": (1, {"int64": "Sequence"})},
    "Sequence": {"instruction_ids": (1, ["int64"])},
    # Who takes part in a collective.
    "Group": {"members": (1, ["int64"])},
    "Pair": {"source": (1, "int64"), "target": (2, "int64")},
    "GroupList": {"groups": (1, ["Group"])},
    "IotaGroups": {
        "count": (1, "int64"),
        "size": (2, "int64"),
        "reshape_dims": (3, ["int64"]),
        "transpose_perm": (4, ["int64"]),
    },
    "MeshGroups": {"mesh": (1, "Mesh"), "axes": (2, ["AxisRef"])},
    "Mesh": {
        "axes": (1, ["MeshAxis"]),
        "device_ids": (2, ["int64"]),
        "iota_transform": (3, "IotaTransform"),
    },
    "MeshAxis": {"name": (1, "string"), "size": (2, "int64")},
    "IotaTransform": {"reshape_dims": (1, ["int64"]), "transpose_perm": (2, ["int64"])},
    "AxisRef": {"index": (1, "int64"), "sub_axis": (2, "SubAxis")},
    "SubAxis": {"pre_size": (1, "int64"), "size": (2, "int64")},
    # Which part of an array each device holds.
    "Sharding": {
        "type": (1, "int32"),
        "tile_dimensions": (3, ["int64"]),
        "devices": (4, ["int64"]),
        "replicate_on_last_tile_dim": (6, "bool"),
        "reshape_dims": (9, ["int64"]),
        "transpose_perm": (10, ["int32"]),
        "named": (14, "NamedSharding"),
    },
    "NamedSharding": {
        "mesh": (2, "Mesh"),
        "dimensions": (3, ["DimensionSharding"]),
        "unreduced_axes": (5, ["AxisRef"]),
    },
    "DimensionSharding": {"axes": (1, ["AxisRef"])},
    # Where an instruction comes from. These ids count from 1.
    "Metadata": {
        "op_name": (2, "string"),
        "source_file": (3, "string"),
        "source_line": (4, "int32"),
        "stack_frame_id": (15, "int32"),
        "scheduling_name": (16, "string"),
    },
    "StackFrameIndex": {
        "file_names": (1, ["string"]),
        "file_locations": (3, ["FileLocation"]),
        "stack_frames": (4, ["StackFrame"]),
    },
    "FileLocation": {"file_name_id": (1, "int32"), "line": (3, "int32")},
    "StackFrame": {"file_location_id": (1, "int32"), "parent_frame_id": (2, "int32")},
}

TYPED_FFI = 4  # a custom_call_api_version
REPLICATED = 0  # the type of a sharding
PRED, S8, S32, S64, U32, F32, TUPLE, E4M3 = 1, 2, 4, 5, 8, 11, 13, 20  # element types
HALVES = (10, 16)
DTYPES = {
    number: np.dtype(getattr(jnp, name))
    for number, name in {
        **{1: "bool", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 21: "int4"},
        **{6: "uint8", 7: "uint16", 8: "uint32", 9: "uint64", 22: "uint4"},
        **{10: "float16", 11: "float32", 12: "float64", 16: "bfloat16"},
        **{15: "complex64", 18: "complex128", 32: "float4_e2m1fn", 33: "float8_e8m0fnu"},
        **{19: "float8_e5m2", 20: "float8_e4m3fn", 23: "float8_e4m3b11fnuz", 28: "float8_e4m3"},
        **{24: "float8_e5m2fnuz", 25: "float8_e4m3fnuz", 29: "float8_e3m4"},
    }.items()
}
INEXACT = {number for number, dtype in DTYPES.items() if jnp.issubdtype(dtype, jnp.inexact)}
INDICES = {number for number, dtype in DTYPES.items() if dtype.kind in "iu" and dtype.itemsize >= 4}


def _add_field(message: Any, name: str, number: int, kind: Any) -> None:
    field = message.field.add(name=name, number=number)
    field.label = field.LABEL_OPTIONAL if isinstance(kind, str) else field.LABEL_REPEATED
    if isinstance(kind, dict):
        ((key, value),) = kind.items()
        entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
        _add_field(entry, "key", 1, key)
        _add_field(entry, "value", 2, value)
        kind = entry.name
    elif isinstance(kind, list):
        (kind,) = kind
    if kind.islower():
        field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type, field.type_name = field.TYPE_MESSAGE, kind


def _make_classes() -> dict[str, Any]:
    # Under proto2, a string that is not UTF-8 does not stop the parser.
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            _add_field(message, field, number, kind)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _make_classes()
Module = _CLASSES["Module"]
Computation = _CLASSES["Computation"]
Instruction = _CLASSES["Instruction"]
Shape = _CLASSES["Shape"]
Literal = _CLASSES["Literal"]
