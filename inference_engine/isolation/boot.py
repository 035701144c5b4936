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
#: Whether this is a frozen app that turns into a worker when it is started as one.
hooked = False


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
    # What a host such as uWSGI left open, its listening sockets among them, is not ours to hold.
    for entry in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ():
        with contextlib.suppress(OSError):
            if int(entry) not in (0, 1, 2, *setup["descriptors"]) and os.get_inheritable(
                int(entry)
            ):
                os.close(int(entry))
    for descriptor in setup["descriptors"]:
        os.set_inheritable(descriptor, False)
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = setup["path"] or [place for place in sys.path if os.path.realpath(place) != here]
    sys.meta_path.insert(0, _PackageFinder(setup["homes"]))

    from inference_engine.isolation.child import serve

    serve(*setup["descriptors"][:-1])  # The last is the lifeline, which only has to stay open.


def divert() -> None:
    """Called before a frozen app's own script. In a worker it never returns."""
    global hooked
    hooked = True
    if SETUP in os.environ:
        main()


if __name__ == "__main__":
    main()
