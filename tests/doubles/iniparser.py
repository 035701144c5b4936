"""Debian's real libiniparser, which is the parser that Tizen uses."""

import ctypes
import functools
import tempfile

from tests.support import missing


class _Dictionary(ctypes.Structure):
    _fields_ = (
        ("n", ctypes.c_int),
        ("size", ctypes.c_ssize_t),
        ("values", ctypes.POINTER(ctypes.c_char_p)),
        ("keys", ctypes.POINTER(ctypes.c_char_p)),
    )


@functools.cache
def _library():
    try:
        library = ctypes.CDLL("libiniparser.so.1")
    except OSError:
        missing("libiniparser1 is not installed")
    library.iniparser_load.restype = ctypes.POINTER(_Dictionary)
    return library


def real_reading(data):
    """Its values by `section:key`, or None where it rejects the file."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        loaded = _library().iniparser_load(file.name.encode())
    if not loaded:
        return None
    table = loaded.contents
    pairs = [(table.keys[i], table.values[i]) for i in range(table.size)]
    _library().iniparser_freedict(loaded)
    return {key: value for key, value in pairs if value is not None}
