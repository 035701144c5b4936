"""The names of the platform's ML API library."""

#: Before its release 1.8.0, the single-shot interface was part of the second.
LIBRARIES = ("libcapi-ml-inference-single.so.1", "libcapi-nnstreamer.so.1")
NOT_INSTALLED = f"The platform's ML API ({LIBRARIES[0]}) is not installed."
