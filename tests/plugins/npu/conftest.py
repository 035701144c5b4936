import os

import pytest

from inference_engine.runner import find_library
from inference_engine_npu import stack


def _only_in_the_library_path(name, also_in=()):
    found = find_library(name)
    return found if found and os.path.dirname(found) == os.getenv("LD_LIBRARY_PATH") else None


@pytest.fixture(autouse=True)
def _no_real_stack(monkeypatch, cache):
    """Even on a board, only a double is found; and what a load sets in this process is undone."""
    monkeypatch.setattr(stack, "find_library", _only_in_the_library_path)
    monkeypatch.setenv("USE_GPU_INFERENCE", "1")


@pytest.fixture
def board(ini):
    """Writes the INI of a board with this delegate, and any more lines.

    Trial runs are off unless asked for, since they would show among the delegate's calls.
    """

    def write(delegate, *lines, verify="no", type="VIVANTE"):
        lines += (f"verify = {verify}",) if verify else ()
        named = [f"delegate = {delegate.path}"] if delegate else []
        return ini("\n".join(["[NPU backend]", f"type = {type}", *named, *lines]))

    return write
