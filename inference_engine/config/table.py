"""The names that Tizen's routing table speaks of. The core names a backend nowhere else.

They mean something even where their plugins are missing or broken. All else about a backend is
what its plugin declares.
"""

STANDARD_NAMES = ("tflite", "one", "opencv", "armnn", "mlapi", "vivante", "triv2")
NPU_TYPES = ("vivante", "triv2")
#: The framework that can serve any runtime. Its plugin and its INI section have this name too.
MLAPI = "mlapi"
MLAPI_OPTIONS = frozenset({"provider", "mlapi_library"})
ALWAYS_MLAPI = (MLAPI, "one")
#: What a request for `mlapi` runs on, and what our advice offers as a fallback.
DEFAULT_RUNTIME = "tflite"
OP_FALLBACK_HINT = f"op fallback = {DEFAULT_RUNTIME.upper()}"
SERVED = {MLAPI: "through MLAPI", "internal": "by Internal"}
