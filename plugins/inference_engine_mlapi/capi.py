"""Declarations of the ML API's single-shot interface (ml-api-common.h, nnstreamer-single.h)."""

from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

NNFW_TENSORFLOW_LITE = 2
NNFW_NNFW = 4
NNFW_VIVANTE = 7
NNFW_ARMNN = 9
NNFW_TRIX_ENGINE = 14

HW_ANY = 0
HW_CPU = 0x1000
HW_CPU_NEON = 0x1100
HW_GPU = 0x2000
HW_NPU_SR = 0x13000

#: ml_tensor_type_e, by NumPy's names.
TENSOR_TYPES = {
    "int32": 0,
    "uint32": 1,
    "int16": 2,
    "uint16": 3,
    "int8": 4,
    "uint8": 5,
    "float64": 6,
    "float32": 7,
    "int64": 8,
    "uint64": 9,
    "float16": 10,
}

#: ml_error_e. The library's own ml_strerror has no text for most of these.
ERRORS = {
    -22: "INVALID_PARAMETER",
    -86: "STREAMS_PIPE",
    -11: "TRY_AGAIN",
    -1073741824: "UNKNOWN",
    -1073741823: "TIMED_OUT",
    -1073741822: "NOT_SUPPORTED",
    -13: "PERMISSION_DENIED",
    -12: "OUT_OF_MEMORY",
    -5: "IO_ERROR",
}

#: Innermost first.
Dimension = c_uint * 16

_H = _INFO = _DATA = c_void_p
_OUT = POINTER(c_void_p)

#: Each function's result and arguments. All are there from Tizen 6.5.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "ml_tensors_info_create": (c_int, _OUT),
    "ml_tensors_info_destroy": (c_int, _INFO),
    "ml_tensors_info_set_count": (c_int, _INFO, c_uint),
    "ml_tensors_info_get_count": (c_int, _INFO, POINTER(c_uint)),
    "ml_tensors_info_get_tensor_name": (c_int, _INFO, c_uint, _OUT),
    "ml_tensors_info_set_tensor_type": (c_int, _INFO, c_uint, c_int),
    "ml_tensors_info_get_tensor_type": (c_int, _INFO, c_uint, POINTER(c_int)),
    "ml_tensors_info_set_tensor_dimension": (c_int, _INFO, c_uint, Dimension),
    "ml_tensors_info_get_tensor_dimension": (c_int, _INFO, c_uint, Dimension),
    "ml_tensors_data_create": (c_int, _INFO, _OUT),
    "ml_tensors_data_destroy": (c_int, _DATA),
    "ml_tensors_data_get_tensor_data": (c_int, _DATA, c_uint, _OUT, POINTER(c_size_t)),
    "ml_check_nnfw_availability": (c_int, c_int, c_int, POINTER(c_bool)),
    "ml_single_open_full": (c_int, _OUT, c_char_p, _INFO, _INFO, c_int, c_int, c_char_p),
    "ml_single_close": (c_int, _H),
    "ml_single_invoke_fast": (c_int, _H, _DATA, _DATA),
    "ml_single_get_input_info": (c_int, _H, _OUT),
    "ml_single_get_output_info": (c_int, _H, _OUT),
    "ml_single_set_input_info": (c_int, _H, _INFO),
    "g_free": (None, c_void_p),
}

#: From Tizen 8.0 and 7.0.
LATER_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "ml_tensors_info_create_extended": (c_int, _OUT),
    "ml_error": (c_char_p,),
}
