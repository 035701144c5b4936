"""The entry point: it turns our errors into plain lines and exit codes."""

from __future__ import annotations

import gc
import io
import logging
import os
import sys
import warnings

from inference_engine._util.libraries import needed_for
from inference_engine.errors import InferenceEngineError, printable


def main() -> None:
    gc.disable()  # Imports leave no garbage, and searching for it takes long.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads that spin.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A label or a path must not end the run.
            stream.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING)
    # Pillow would warn of a huge picture just before we refuse it.
    warnings.filterwarnings("ignore", module="PIL")
    try:
        with needed_for("The command"):
            from inference_engine.cli.app import app_for

        app = app_for(sys.argv[1:])
        gc.freeze()
        gc.enable()
        app(prog_name="inference-engine")
    except (InferenceEngineError, OSError) as error:  # The latter from a full disk, say.
        print("error:", printable(str(error), keep="\n"), file=sys.stderr)
        sys.exit(1)
    finally:
        gc.enable()
