"""onert's C API, in the order of nnfw.h. Every function returns an NNFW_STATUS."""

from ctypes import POINTER, Structure, c_char_p, c_int, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any

#: NNFW_TYPE, as the NumPy type that holds each.
TYPES = {
    0: "float32",
    1: "int32",
    2: "uint8",  # QUANT8_ASYMM
    3: "bool",
    4: "uint8",
    5: "int64",
    6: "int8",  # QUANT8_ASYMM_SIGNED
    7: "int16",  # QUANT16_SYMM_SIGNED
}

STATUS_INSUFFICIENT_OUTPUT_SIZE = 5

INFO_ID_VERSION = 0

MAX_RANK = 6


class TensorInfo(Structure):
    _fields_ = (("dtype", c_int), ("rank", c_int32), ("dims", c_int32 * MAX_RANK))


Session = c_void_p

FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "nnfw_create_session": (POINTER(Session),),
    "nnfw_close_session": (Session,),
    "nnfw_load_model_from_file": (Session, c_char_p),
    "nnfw_set_input_tensorinfo": (Session, c_uint32, POINTER(TensorInfo)),
    "nnfw_prepare": (Session,),
    "nnfw_run": (Session,),
    "nnfw_set_input": (Session, c_uint32, c_int, c_void_p, c_size_t),
    "nnfw_set_output": (Session, c_uint32, c_int, c_void_p, c_size_t),
    "nnfw_input_size": (Session, POINTER(c_uint32)),
    "nnfw_output_size": (Session, POINTER(c_uint32)),
    "nnfw_input_tensorinfo": (Session, c_uint32, POINTER(TensorInfo)),
    "nnfw_output_tensorinfo": (Session, c_uint32, POINTER(TensorInfo)),
    "nnfw_set_available_backends": (Session, c_char_p),
    "nnfw_query_info_u32": (Session, c_int, POINTER(c_uint32)),
}
