import pytest
from inference_engine_vivante import stack


@pytest.fixture(autouse=True)
def _no_real_stack(monkeypatch, cache):
    """Even on a board, only a double is found; and what a load sets in this process is undone."""
    monkeypatch.setattr(stack, "_DIRECTORIES", ())
    monkeypatch.setenv("USE_GPU_INFERENCE", "1")


@pytest.fixture
def board(ini):
    """Writes the INI of a board with this delegate, and any more lines."""

    def write(delegate, *lines):
        named = [f"delegate = {delegate.path}"] if delegate else []
        return ini("\n".join(["[NPU backend]", "type = VIVANTE", *named, *lines]))

    return write
