"""XNNPACK with a weight cache, as a delegate for the Interpreter.

The Interpreter has no option for the cache. CompiledModel has, but it cannot size an output by its
values, loads the GPU's library, and truncates a cache file that it dislikes under those who have
it mapped. So the delegate comes from libLiteRt's interface for accelerators: see
litert_accelerator_def.h and litert_runtime_context.h in LiteRT's litert/c/internal.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from ctypes import byref, c_void_p
from typing import Any

from inference_engine.runner import captured_stderr

#: The interface is not a public one, so it is used only in releases that the tests have run on.
_RELEASES = ("LiteRT 2.4.",)
_DEFINITION = "LiteRtStaticLinkedAcceleratorXnnpackDef"
#: The places, in LiteRtRuntimeContext's table, of the functions that the accelerator calls.
_CONTEXT = {
    10: "LiteRtGetOpaqueOptions",
    11: "LiteRtFindOpaqueOptionsData",
    18: "LiteRtWrapDelegate",
}


class _Definition(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_uint16),
        ("major", ctypes.c_uint16),
        ("descriptions", c_void_p * 4),
        ("create_delegate", ctypes.CFUNCTYPE(ctypes.c_int, *[c_void_p] * 5)),
    )


def find_library(api: Any, version: str) -> str | None:
    """The path of the runtime's libLiteRt, if this module knows how to drive it."""
    path = os.path.join(os.path.dirname(api.__file__), "libLiteRt.so")
    return path if version.startswith(_RELEASES) and os.path.isfile(path) else None


def apply(path: str, interpreter: Any, descriptor: int, threads: int | None) -> None:
    """Delegate an interpreter's graphs. XNNPACK fills an empty file, and maps any other."""
    library, libc = ctypes.CDLL(path), ctypes.CDLL(None)
    definition = ctypes.POINTER(_Definition).in_dll(library, _DEFINITION).contents
    if definition.major != 1:
        raise RuntimeError("libLiteRt's accelerators have an unknown layout")
    context = (c_void_p * (max(_CONTEXT) + 1))()
    for place, name in _CONTEXT.items():
        context[place] = ctypes.cast(getattr(library, name), c_void_p)
    # All that is asked of the accelerator is that its second field, the environment, is set.
    accelerator = (c_void_p * 2)(None, ctypes.addressof(context))
    options, opaque, wrapper, delegate = (c_void_p() for _ in range(4))
    while (own := os.dup(descriptor)) == 0:  # XNNPACK closes it, and takes 0 for none.
        pass
    text = f"num_threads = {threads or 1}\nweight_cache_file_descriptor = {own}\n"
    libc.strdup.restype = c_void_p
    payload = c_void_p(libc.strdup(text.encode()))
    # It says only on stderr that it rejects a file, and ends the process if that is then used.
    with captured_stderr() as printed:
        failed = (
            library.LiteRtCreateOptions(byref(options))
            or library.LiteRtCreateOpaqueOptions(b"cpu_options", payload, libc.free, byref(opaque))
            or library.LiteRtAddOpaqueOptions(options, opaque)
            or definition.create_delegate(context, None, accelerator, options, byref(wrapper))
            or library.LiteRtUnwrapDelegate(wrapper, byref(delegate))
        )
    library.LiteRtDestroyOptions(options)
    if failed:
        raise RuntimeError(f"XNNPACK did not start (status {failed})")
    if "could neither be loaded from or saved to" in printed.text:
        library.LiteRtDestroyDelegateWrapper(wrapper)
        raise RuntimeError("XNNPACK rejects the cached weights")
    native = interpreter._interpreter
    weakref.finalize(native, library.LiteRtDestroyDelegateWrapper, wrapper).atexit = False
    native.ModifyGraphWithDelegate(delegate.value)
