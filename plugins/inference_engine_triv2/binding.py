"""Compiles shim.c against the device's headers with cffi's API mode, caches it, and imports it."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import re
import shlex
import subprocess
import sysconfig
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader
from pathlib import Path
from typing import Any

from inference_engine.errors import BackendUnavailableError
from inference_engine.runner import cache_directory, replacing, scratch_directory
from inference_engine_triv2 import locate

COMMAND = "python -m inference_engine_triv2.build"

_MODULE = "_inference_engine_triv2"
_HERE = Path(__file__).parent
_SEAL = hashlib.sha256().digest_size
# Older compilers only warn where a call does not fit the headers' prototype.
_STRICT = ("implicit-function-declaration", "incompatible-pointer-types", "int-conversion")
_ONLY_THE_COMPILER_KNOWS = """
    struct ie_driver { ...; };
    static const char *const ie_shim_digest;
    static const char *const ie_headers_digest;
"""


def load(headers: str | None, prebuilt: str | None, cache: str | None = None) -> Any:
    """The extension module: the one named, else the cached one, else a new one."""
    if prebuilt:
        return _load_prebuilt(prebuilt, headers)
    headers = locate.headers(headers)
    key = _digest(_shim() + _read_headers(headers))
    cached = Path(cache_directory("triv2", key + EXTENSION_SUFFIXES[0], root=cache))
    with contextlib.suppress(ImportError, OSError):
        # Checked first, since loading a truncated library kills the process.
        if (entry := cached.read_bytes()) == _sealed(entry[:-_SEAL]):
            return _import(cached)
    with scratch_directory() as scratch:
        built = Path(scratch, "binding.so")
        built.write_bytes(build(headers))
        with contextlib.suppress(OSError):
            publish(_sealed(built.read_bytes()), cached)
        try:
            return _import(built)
        except ImportError as error:
            raise BackendUnavailableError(
                f"The TRIV2 binding was built but cannot be loaded: {error}. Check that $CC "
                "compiles for this machine, and that $TMPDIR allows running code."
            ) from None


def build(headers: str) -> bytes:
    """The binding for the headers in this directory, compiled by $CC with $CFLAGS."""
    try:
        import cffi
    except ImportError:
        raise BackendUnavailableError("TRIV2 needs cffi. Run: pip install cffi") from None

    text = _read_headers(headers)
    source = f'static const char *const ie_shim_digest = "{_digest(_shim())}";\n'
    source += f'static const char *const ie_headers_digest = "{_digest(text)}";\n'
    if not re.search(rb"\bnpu_constraint\b", text):
        source += "#define npu_constraint npuConstraint\n"  # Its name in older releases.
    ffi = cffi.FFI()
    ffi.cdef((_HERE / "shim.h").read_text() + _ONLY_THE_COMPILER_KNOWS)
    ffi.set_source(_MODULE, source + _shim().decode(), compiler_verbose=0)
    with scratch_directory() as scratch:
        code, output = os.path.join(scratch, "binding.c"), os.path.join(scratch, "binding.so")
        # Not ffi.compile(), which changes the working directory of the whole process.
        ffi.emit_c_code(code)
        _compile(headers, code, output)
        return Path(output).read_bytes()


def publish(binary: bytes, path: Path) -> None:
    """Write a file that others see whole or not at all, also after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(str(path)) as draft, open(draft, "xb") as file:
        file.write(binary)
        file.flush()
        os.fsync(file.fileno())


def _compile(headers: str, code: str, output: str) -> None:
    command = shlex.split(os.environ.get("CC") or "cc") + shlex.split(os.environ.get("CFLAGS", ""))
    command += ["-shared", "-fPIC", "-O2", *(f"-Werror={fault}" for fault in _STRICT)]
    command += ["-I", headers, "-I", sysconfig.get_path("include"), code, "-o", output, "-ldl"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BackendUnavailableError(
            f"The TRIV2 binding needs a C compiler, and {command[0]} cannot be run: "
            f"{error.strerror}. Install one, or build the binding elsewhere with `{COMMAND}` and "
            "name it with the `binding` option."
        ) from None
    if result.returncode:
        lines = result.stderr.splitlines()
        causes = [line for line in lines if "error" in line] or lines
        raise BackendUnavailableError(
            f"The TRIV2 binding does not compile against {headers}. It needs those headers to be "
            "libnpu-engine's, and Python's own (python3-devel).",
            details=causes[:8],
        )


def _load_prebuilt(path: str, headers: str | None) -> Any:
    again = f"Build it with `{COMMAND}`."
    try:
        module = _import(Path(path).absolute())
    except ImportError as error:
        raise BackendUnavailableError(
            f"The TRIV2 binding {path} cannot be loaded: {error}. {again}"
        ) from None
    if module.ffi.string(module.lib.ie_shim_digest).decode() != _digest(_shim()):
        raise BackendUnavailableError(f"{path} is from another release of this plugin. {again}")
    try:
        headers = locate.headers(headers)
    except BackendUnavailableError:
        return module
    if module.ffi.string(module.lib.ie_headers_digest).decode() != _digest(_read_headers(headers)):
        raise BackendUnavailableError(f"{path} was built for other headers than {headers}. {again}")
    return module


def _import(path: Path) -> Any:
    loader = ExtensionFileLoader(_MODULE, str(path))
    spec = importlib.util.spec_from_file_location(_MODULE, path, loader=loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _shim() -> bytes:
    return (_HERE / "shim.h").read_bytes() + (_HERE / "shim.c").read_bytes()


def _read_headers(directory: str) -> bytes:
    """The driver's headers, with every file of theirs that they include."""
    paths = [Path(directory, name).resolve() for name in locate.HEADERS]
    texts = []
    for path in paths:  # It grows as includes are found.
        try:
            texts.append(path.read_bytes())
        except OSError as error:
            raise BackendUnavailableError(f"{path} cannot be read: {error.strerror}.") from None
        for name in re.findall(rb'#\s*include\s*[<"]([^>"\n]+)', texts[-1]):
            for home in (path.parent, directory):
                included = Path(home, os.fsdecode(name)).resolve()
                if included.is_file() and included not in paths:
                    paths.append(included)
    return b"\0".join(texts)


def _sealed(binary: bytes) -> bytes:
    """With its checksum at the end, where the dynamic loader does not look."""
    return binary + hashlib.sha256(binary).digest()


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:32]
