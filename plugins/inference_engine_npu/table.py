"""Each NPU that a TFLite delegate or an ONNX Runtime provider drives, as a row of data.

No row has run on hardware. docs/npu.md says which of these facts are unconfirmed.
"""

from collections.abc import Mapping
from typing import NamedTuple

INTEGERS = "8-bit integers"
HALF = "8-bit integers or half precision"
#: In an option or a variable, it stands for the model's own folder in the cache.
CACHE = "{cache}"


class Known(NamedTuple):
    """A pattern in a runtime's error, and the way out. With `device`, the model is not at fault."""

    words: str
    advice: str
    device: bool = False


class Row(NamedTuple):
    #: The value of `[NPU backend] type`, in lower case.
    name: str
    formats: tuple[str, ...]
    install: str
    #: For .tflite: the delegate. Later ones are other rows' delegates, which also drive this NPU.
    libraries: tuple[str, ...] = ()
    #: For .onnx: the provider, and the Python module that brings it where it is a plugin.
    provider: str = ""
    provider_module: str = ""
    #: Defaults for `delegate options` and `provider options`.
    options: Mapping[str, str] = {}
    environment: Mapping[str, str] = {}
    #: These give the driver its cache. The variables are set only during a load.
    cache_options: Mapping[str, str] = {}
    cache_environment: Mapping[str, str] = {}
    #: Patterns for the device's node, its ids on USB, and the kernel module that makes the node.
    nodes: tuple[str, ...] = ()
    usb_ids: tuple[str, ...] = ()
    driver: str = ""
    #: The processor on which the maker's library is an emulator, or the variable that starts one.
    emulated_on: str = ""
    emulator_variable: str = ""
    #: What shows that a model was compiled for it: see `Backend.markers`.
    markers: tuple[str, ...] = ()
    #: Whether it runs only what was compiled ahead, and the option that names that, if one does.
    compiled_only: bool = False
    compiled_option: str = ""
    precision: str = INTEGERS
    fixed_shapes: bool = True
    #: The way out where it takes none of a model's operators.
    takes: str = "Use a model that it supports: most NPUs need one that is quantised."
    errors: tuple[Known, ...] = ()


EDGETPU = Row(
    name="edgetpu",
    formats=("tflite",),
    install="Coral's libedgetpu1-std package, built for the same TFLite version as the runtime",
    libraries=("libedgetpu.so.1",),
    nodes=("/dev/apex_*",),
    usb_ids=("1a6e:089a", "18d1:9302"),
    driver="apex",
    markers=("edgetpu-custom-op",),
    compiled_only=True,
    takes="Compile a quantised model with edgetpu_compiler, and name the result as `compiled`.",
    errors=(
        Known(
            "did not start",
            "Only one process can use an Edge TPU: if another has it, let the apps share it with "
            "isolation = service.",
            device=True,
        ),
    ),
)

ETHOSU = Row(
    name="ethosu",
    formats=("tflite",),
    install="NXP's image for the i.MX 93, which has tensorflow-lite-ethosu-delegate",
    libraries=("libethosu_delegate.so",),
    # Given a model that was not compiled ahead, it runs Vela and keeps the result in that folder.
    cache_options={"cache_file_path": CACHE},
    nodes=("/dev/ethosu0",),
    driver="ethosu",
    markers=("ethos-u",),
    takes="Quantise the model to int8. Vela reports success on a float model, but moves nothing.",
    errors=(
        Known(
            "Failed to create ethos_u driver",
            "If its node is not /dev/ethosu0, set delegate options = device_name:PATH.",
            device=True,
        ),
    ),
)

NEUTRON = Row(
    name="neutron",
    formats=("tflite",),
    install="NXP's image for the i.MX 95, which has tensorflow-lite-neutron-delegate",
    libraries=("libneutron_delegate.so",),
    nodes=("/dev/neutron0",),
    markers=("NeutronGraph", "NeutronOp"),
    takes="Quantise the model to int8, and convert it with NXP's neutron-converter.",
    errors=(
        Known(
            "failed at the first run",
            "Convert the model with the neutron-converter that matches the board's firmware.",
        ),
    ),
)

TEFLON = Row(
    name="teflon",
    formats=("tflite",),
    install="sudo apt install mesa-teflon-delegate (on Debian 13 for arm64)",
    libraries=("libteflon.so",),
    nodes=("/dev/dri/renderD*", "/dev/accel/*"),
    driver="etnaviv, or rocket for Rockchip",
    takes="Use a quantised model with convolutions.",
    errors=(
        Known(
            "did not start",
            "Teflon needs the mainline kernel's etnaviv, rocket or ethosu driver, and does not "
            "work with a board vendor's own.",
            device=True,
        ),
    ),
)

VIVANTE = Row(
    name="vivante",
    formats=("tflite", "nb"),
    install=f"the board vendor's image, or else {TEFLON.install}",
    libraries=("libvx_delegate.so", *TEFLON.libraries),
    # On i.MX, 1 sends the graph to the GPU.
    environment={"USE_GPU_INFERENCE": "0"},
    # The driver's cache. The delegate's own `cache_file_path` has one file for all partitions.
    cache_environment={
        "VIV_VX_ENABLE_CACHE_GRAPH_BINARY": "1",
        "VIV_VX_CACHE_BINARY_GRAPH_DIR": CACHE,
    },
    nodes=("/dev/galcore",),
    driver="galcore",
    emulator_variable="VSIMULATOR_CONFIG",
    markers=("vsi-npu",),
)

QNN = Row(
    name="qnn",
    formats=("onnx", "tflite"),
    install='pip install "inference-engine[qnn]" for .onnx; Qualcomm\'s QAIRT SDK for .tflite',
    libraries=("libQnnTFLiteDelegate.so",),
    provider="QNNExecutionProvider",
    provider_module="onnxruntime_qnn",
    options={"backend_type": "htp"},
    nodes=("/dev/fastrpc-cdsp",),
    emulated_on="x86_64",
    markers=("QNNExecutionProvider", "QNN"),
    precision=HALF,
    takes="Use a model with fixed shapes, in float32 or with QuantizeLinear nodes.",
    errors=(
        Known(
            "was inserted using the NHWC format",
            "This chip may have no half precision: use a quantised model.",
        ),
    ),
)

TIDL = Row(
    name="tidl",
    formats=("tflite", "onnx"),
    install="TI's Processor SDK image, which has its builds of TFLite and ONNX Runtime",
    libraries=("libtidl_tfl_delegate.so",),
    provider="TIDLExecutionProvider",
    emulated_on="x86_64",
    compiled_only=True,
    compiled_option="artifacts_folder",
    takes="Compile the model with TI's edgeai-tidl-tools, and name the result in its [model …] "
    "section: delegate options = artifacts_folder:PATH, or `provider options` for .onnx.",
)

VITISAI = Row(
    name="vitisai",
    formats=("onnx",),
    install="AMD's Ryzen AI Software, which has its own build of ONNX Runtime",
    provider="VitisAIExecutionProvider",
    cache_options={"cache_dir": CACHE, "cache_key": "model"},
    nodes=("/dev/accel/*",),
    driver="amdxdna",
    markers=("VitisAIExecutionProvider",),
    precision=HALF,
    takes="Quantise the model for this NPU, and check provider options = config_file:PATH.",
)

# The INI describes these two. Few NPUs compute in float32, so rounding is expected of them.
DELEGATE = Row(
    name="delegate",
    formats=("tflite",),
    install="the path of the NPU maker's TFLite delegate",
    precision=HALF,
    fixed_shapes=False,
)

PROVIDER = Row(
    name="provider",
    formats=("onnx",),
    install="the name of a provider in the NPU maker's build of ONNX Runtime, or in its plugin",
    precision=HALF,
    fixed_shapes=False,
    takes="Use a model that it supports. If it needs fixed shapes, set fixed shapes = yes.",
)

ROWS = {
    row.name: row
    for row in (EDGETPU, ETHOSU, NEUTRON, TEFLON, VIVANTE, QNN, TIDL, VITISAI, DELEGATE, PROVIDER)
}
