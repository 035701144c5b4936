"""Bundles what is imported by name, and so is hidden from PyInstaller's analysis."""

import contextlib
import importlib.metadata
import importlib.util

from PyInstaller.utils import hooks

_NOT_FOR_APPS = ("inference_engine.__main__", "inference_engine.cli", "inference_engine.testing")

_points = importlib.metadata.entry_points(group="inference_engine")
_packages = {"inference_engine", *(point.module.partition(".")[0] for point in _points)}

hiddenimports = [
    module
    for package in (*_packages, "circle_schema.v0_10")
    for module in hooks.collect_submodules(package, lambda name: not name.startswith(_NOT_FOR_APPS))
]
datas = [file for package in _packages for file in hooks.collect_data_files(package)]
binaries = []
# An app that uses one of these imports it itself.
excludedimports = ["dask", "distributed", "prometheus_client", "pytest", "starlette", "uvicorn"]
# A worker under another `python` reads the sources, as does our own reader of LiteRT's schema.
module_collection_mode = dict.fromkeys([*_packages, "ai_edge_litert"], "pyz+py")

for _module in (
    "ai_edge_litert.compiled_model",
    "ai_edge_litert.interpreter",
    "ai_edge_litert.schema_py_generated",
    "tflite_runtime.interpreter",
    "onert",
    "onnxruntime_qnn",
    "openvino",
):
    if importlib.util.find_spec(_runtime := _module.partition(".")[0]):
        hiddenimports.append(_module)
        _libraries = hooks.collect_dynamic_libs(_runtime, search_patterns=["lib*.so", "lib*.so.*"])
        # No backend loads the compilers of LiteRT's NPU vendors, each of which lacks its SDK.
        binaries += [lib for lib in _libraries if "vendors" not in lib[1]]

# Entry points are how plugins are found, and a runtime's version is part of a verdict's key.
_owners = importlib.metadata.packages_distributions()
_runtimes = ("ai_edge_litert", "tflite_runtime", "cv2", "ncnn", "onnxruntime", "openvino")
for _name in {
    *(point.dist.name for point in _points if point.dist),
    *(name for runtime in _runtimes for name in _owners.get(runtime, ())),
}:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        datas += hooks.copy_metadata(_name)
