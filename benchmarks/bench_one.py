"""One call on onert through a session, against onert's own Python binding."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import inference_engine as ie
from benchmarks.harness import Row, interleave, model


def rows() -> Iterator[Row]:
    import onert

    path = model("nnpkg_add/add.tflite")
    binding = onert.infer.session(path)
    with ie.load(path, "one", isolation="none") as session:
        x = np.ones(session.inputs[0].shape, np.float32)
        np.testing.assert_array_equal(session.run(x), binding.infer([x]))
        theirs, ours = interleave(lambda: binding.infer([x]), lambda: session.run(x))
    yield Row(
        "add on ONE, in process", "onert's Python binding", ours * 1e6, theirs * 1e6, "µs", 0.25
    )
