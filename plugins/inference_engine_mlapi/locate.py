"""Says whether the platform's ML API library may be here, without loading it."""

import os

#: Before its release 1.8.0, the single-shot interface was part of the second.
LIBRARIES = ("libcapi-ml-inference-single.so.1", "libcapi-nnstreamer.so.1")
NOT_INSTALLED = f"The platform's ML API ({LIBRARIES[0]}) is not installed."


def is_installed(name: str) -> bool:
    if os.sep in name:
        return os.path.isfile(name)
    places = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/lib64", "/usr/lib", "/lib"]
    if any(os.path.isfile(os.path.join(place, name)) for place in places if place):
        return True
    try:
        with open("/etc/ld.so.cache", "rb") as file:
            return os.fsencode(f"/{name}\0") in file.read()
    except OSError:
        return False
