"""`keep disagreements`: the inputs on which a route was wrong, for `compare` to replay."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from inference_engine._util.files import replacing
from inference_engine.tensors import Array
from inference_engine.verification.tolerance import as_bytes

#: For all models together. The oldest go first.
LIMIT = 64 << 20
_MOST_FILES = 1000


def keep_disagreement(directory: str, model: str, inputs: Sequence[Array]) -> str:
    """Save them in the model's own folder, for this user alone. It returns words for the log."""
    arrays = [as_bytes(array).astype("S") if array.dtype.hasobject else array for array in inputs]
    if sum(array.nbytes for array in arrays) > LIMIT - (1 << 16):
        return f"Its inputs are not kept, as they are over {LIMIT >> 20} MiB."
    folder = Path(directory, model.lstrip("."))
    path = folder / f"disagreement-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}.npz"
    try:
        os.makedirs(directory, 0o700, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        with replacing(str(path)) as draft:
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with open(descriptor, "wb") as file:
                np.savez(file, *arrays)
    except OSError as error:
        return f"Its inputs cannot be kept in {directory}: {error.strerror}."
    with contextlib.suppress(OSError):  # Another process may be at the same work.
        kept, total = Path(directory).glob("*/disagreement-*.npz"), 0
        for count, each in enumerate(sorted(kept, key=os.path.getmtime, reverse=True), 1):
            total += each.stat().st_size
            if each != path and (total > LIMIT or count > _MOST_FILES):
                each.unlink()
    return f"Its inputs are in {path}."
