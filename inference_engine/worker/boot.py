"""The script that a worker's interpreter starts with.

Under another Python it makes only this project's packages and the plugins importable, not the
rest of the app's environment, so that interpreter keeps its own NumPy and its own runtimes.
"""

import contextlib
import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

#: The environment variable that tells a worker all it needs. Its arguments are only for `ps`.
SETUP = "INFERENCE_ENGINE_WORKER"


class _PackageFinder:
    def __init__(self, homes: "dict[str, str]") -> None:
        self._homes = homes

    def find_spec(self, name: str, *rest: object) -> "ModuleSpec | None":
        return PathFinder.find_spec(name, [self._homes[name]]) if name in self._homes else None


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("A worker needs Python 3.10 or later, and this is " + sys.version.split()[0])
    setup = json.loads(os.environ.pop(SETUP))
    with contextlib.suppress(OSError), open("/proc/self/comm", "wb") as name:
        name.write(setup["name"].encode(errors="replace"))
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = setup["path"] or [place for place in sys.path if os.path.realpath(place) != here]
    sys.meta_path.insert(0, _PackageFinder(setup["homes"]))

    from inference_engine.worker.child import serve

    serve(*setup["descriptors"])


if __name__ == "__main__":
    main()
