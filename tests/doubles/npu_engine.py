"""Builds the doubles of libnpu-engine. See stand_in.py for their models and controls."""

import shutil
from pathlib import Path
from typing import NamedTuple

from tests.support import DOUBLES, compile_library

#: Their struct layouts, enum numbers and name for the constraint all differ.
VARIANTS = {1: "npu_constraint", 2: "npuConstraint"}


class NpuEngine(NamedTuple):
    library: Path
    headers: Path

    @property
    def options(self):
        return {"library": str(self.library), "headers": str(self.headers)}

    @property
    def ini(self):
        """A whole [NPU backend] section, to which more keys may be added."""
        return f"[NPU backend]\ntype = TRIV2\nlibrary = {self.library}\nheaders = {self.headers}\n"


def write_headers(directory, variant):
    shutil.copytree(DOUBLES / "triv2" / "include", directory, dirs_exist_ok=True)
    (directory / "variant.h").write_text(
        f"#define VARIANT {variant}\n#define CONSTRAINT {VARIANTS[variant]}\n"
    )
    return directory


def build_npu_engine(directory, variant=1):
    headers = write_headers(Path(directory) / "include", variant)
    source = DOUBLES / "triv2" / "npu_engine.c"
    library = Path(directory) / "libnpu-engine.so"
    flags = ["-I", headers, f"-Wl,-soname,{library.name}"]
    return NpuEngine(compile_library(library, *flags, source), headers)
