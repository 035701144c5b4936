"""Names the package that is missing, since a minimal install has little more than NumPy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from inference_engine.errors import BackendUnavailableError

#: What to install for a module, where that is not the module's own name.
_PACKAGES = {
    "PIL": "pillow",
    "circle_schema": "circle-schema",
    "cv2": "opencv-python-headless",
    "distributed": '"dask[distributed]"',
    "google": "protobuf",
    "prometheus_client": "prometheus-client",
    "yaml": "pyyaml",
}


@contextlib.contextmanager
def needed_for(purpose: str, extra: str | None = None) -> Iterator[None]:
    """Around imports, or on a function that has some. `extra` is ours that brings them all."""
    try:
        yield
    except ImportError as error:
        module = (error.name or "").partition(".")[0]
        if not isinstance(error, ModuleNotFoundError) or not module:
            raise BackendUnavailableError(f"{purpose} needs a broken library: {error}") from error
        package = _PACKAGES.get(module, module)
        wanted = f'"inference-engine[{extra}]"' if extra else package
        raise BackendUnavailableError(
            f"{purpose} needs {package}, which is not installed.",
            advice=f"To install it: pip install {wanted}",
        ) from None
