import dataclasses
import pickle

import pytest

import inference_engine as ie
from inference_engine.config.registry import Registry, discover
from inference_engine.models.source import Source
from inference_engine.plugin import Probe
from inference_engine.routing.request import Request
from inference_engine.routing.router import Router
from inference_engine.runner import Model
from tests.support import python

TRIV2 = "[NPU backend]\ntype = TRIV2\n"
VIVANTE = "[NPU backend]\ntype = VIVANTE\n"


@pytest.mark.parametrize(
    ("text", "backend", "device", "expected"),
    [
        ("", "tflite", None, "cpu internal tflite tflite none"),
        ("", "TFLite", "CPU", "cpu internal tflite tflite none"),
        ("", "auto", None, "cpu internal tflite tflite none"),
        ("", "armnn", "gpu", "gpu internal armnn armnn process"),
        ("", "opencv", None, "cpu internal opencv opencv process"),
        ("", "one", None, "cpu mlapi mlapi one process"),
        ("", "mlapi", None, "cpu mlapi mlapi tflite process"),
        ("[TFLITE]\nAPI framework = MLAPI", "tflite", None, "cpu mlapi mlapi tflite process"),
        ("[TFLITE]\nAPI framework = MLAPI", "armnn", None, "cpu internal armnn armnn process"),
        ("[ARMNN]\nAPI framework = MLAPI", "armnn", None, "cpu mlapi mlapi armnn process"),
        ("[OPENCV]\nAPI framework = MLAPI", "opencv", None, "cpu mlapi mlapi opencv process"),
        ("[ONE]\nAPI framework = Internal", "one", None, "cpu mlapi mlapi one process"),
        ("[TFLITE]\nAPI framework = Internal", "mlapi", None, "cpu mlapi mlapi tflite process"),
        ("[ONE]\nisolation = none", "one", None, "cpu mlapi mlapi one none"),
        ("[TFLITE]\nisolation = process", "tflite", None, "cpu internal tflite tflite process"),
        ("[TFLITE]\ntimeout = 1", "tflite", None, "cpu internal tflite tflite process"),
        ("[TFLITE]\ntimeout = none", "tflite", None, "cpu internal tflite tflite none"),
        ("[TFLITE]\npython = python3", "tflite", None, "cpu internal tflite tflite process"),
        (TRIV2, "tflite", "npu", "npu mlapi mlapi triv2 process"),
        (TRIV2, "one", "custom", "npu mlapi mlapi triv2 process"),
        (TRIV2, "auto", "npu", "npu mlapi mlapi triv2 process"),
        (TRIV2, "triv2", None, "npu mlapi mlapi triv2 process"),
        (TRIV2 + "isolation = none\ntimeout = 1", "triv2", None, "npu mlapi mlapi triv2 none"),
        (VIVANTE, "mlapi", "npu", "npu mlapi mlapi vivante process"),
        (VIVANTE, "vivante", None, "npu mlapi mlapi vivante process"),
        (VIVANTE, "tflite", "npu,cpu", "npu mlapi mlapi vivante process"),
        ("", "tflite", ["npu", "cpu"], "cpu internal tflite tflite none"),
        ("[NPU backend]\nfallback = ONE", "tflite", "npu", "cpu mlapi mlapi one process"),
    ],
)
def test_the_routing_table(ini, text, backend, device, expected):
    route = ie.route(backend, device, config=ini(text))
    found = (route.device, route.framework, route.plugin, route.runtime, route.isolation)
    assert " ".join(found) == expected


@pytest.mark.parametrize("backend", ["tflite", "one", "armnn", "opencv", "mlapi"])
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_npu_type_does_not_affect_cpu_requests(ini, backend, device):
    with_npu = ie.route(backend, device, config=ini(TRIV2 + "threads = 7"))
    without = ie.route(backend, device, config=ini(""))
    assert (with_npu.runtime, with_npu.options) == (without.runtime, without.options)


@pytest.mark.parametrize(
    ("text", "backend", "device", "words"),
    [
        ("", "tflite", "npu", r"has no \[NPU backend\] type"),
        ("", "triv2", None, r"has no \[NPU backend\] type"),
        (VIVANTE, "triv2", None, r"board.ini:2: \[NPU backend\] type = VIVANTE, so .* no TRIV2"),
        (TRIV2, "triv2", "cpu", "does not run on the CPU"),
    ],
)
def test_a_device_that_is_not_there_is_refused(ini, text, backend, device, words):
    with pytest.raises(ie.BackendUnavailableError, match=words):
        ie.route(backend, device, config=ini(text))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"backend": "tflit"}, "Did you mean tflite\\? The known ones are tflite, one, opencv"),
        ({"backend": None}, "must be a name"),
        ({"device": "gpuu"}, "Did you mean gpu"),
        ({"device": ""}, "has no value"),
        ({"thread": 2}, "Did you mean threads"),
        ({"threads": 0}, "threads=0 is not a whole number"),
        ({"threads": True}, "is not a whole number"),
        ({"timeout": -1}, "above zero"),
        ({"timeout": 1, "isolation": "none"}, "needs a worker"),
        ({"python": "python3", "isolation": "none"}, "needs a worker"),
        ({"backend": "mlapi", "provider": "platfrom"}, "Did you mean platform"),
        ({"config": 3}, "a path or a Config"),
    ],
)
def test_a_wrong_request_is_a_config_error(arguments, words):
    with pytest.raises(ie.ConfigError, match=words):
        ie.route(**arguments)


def test_the_call_wins_over_the_model_which_wins_over_the_backend(ini, add):
    config = ini("""
        [TFLITE]
        threads = 1
        load timeout = 11
        timeout = 12
        [model ADD.*]
        threads = 2
        timeout = 22
    """)
    options = ie.route(model=add, config=config, threads=3).options
    assert (options["threads"], options["timeout"], options["load_timeout"]) == (3, 22, 11)


def test_a_model_section_chooses_only_for_apps_that_ask_for_auto(ini, add):
    config = ini("""
        [model *.tflite]
        backend = ARMNN
        [model add.tflite]
        backend = ONE
        device = gpu
        threads = 5
    """)
    auto = ie.route(model=add, config=config)
    assert (auto.backend, auto.device, auto.options["threads"]) == ("one", "gpu", 5)
    assert ie.route(model=add, device="cpu", config=config).device == "cpu"
    named = ie.route("tflite", model=add, config=config)
    assert (named.backend, named.device, named.options["threads"]) == ("tflite", "cpu", None)


@pytest.mark.parametrize(
    ("formats", "installed", "text", "expected"),
    [
        ("tflite", "tflite one opencv armnn", "", "tflite"),
        ("tflite", "one opencv armnn", "", "one"),
        ("tflite", "armnn opencv", "", "opencv"),
        ("tflite", "armnn vivante", VIVANTE, "armnn"),
        ("tflite", "vivante", VIVANTE, "vivante"),
        ("tflite", "vivante", "", "tflite"),
        ("circle", "tflite one", "", "one"),
        ("onnx", "tflite opencv", "", "opencv"),
        ("tvn", "tflite triv2", TRIV2, "triv2"),
    ],
)
def test_auto_takes_the_first_installed_reader(ini, formats, installed, text, expected):
    def probed(name, backend):
        found = Probe(unavailable=None if name in installed.split() else "it is absent")
        return dataclasses.replace(backend, probe=lambda options: found)

    registry = Registry({name: probed(name, b) for name, b in discover().backends.items()})
    request = Request(source=Source("m", (Model(format=formats),)))
    router = Router(request, ie.read_config(ini(text)), registry)
    assert next(router.candidates()).outcome.runtime == expected


def test_reasons_cite_the_line_that_decided(ini):
    config = ini("\n; a comment\n[TFLITE]\nAPI framework = MLAPI\nthreads = 2")
    reasons = ie.route("tflite", config=config).reasons
    assert f"{config}:3: [TFLITE] API framework = MLAPI." in reasons
    assert f"{config}:4: [TFLITE] threads = 2." in reasons


def test_only_a_worker_has_a_timeout_by_default():
    assert ie.route("tflite").options["timeout"] is None
    assert ie.route("mlapi").options["timeout"] == 60
    assert ie.route("mlapi", timeout=None).options["timeout"] is None


def test_a_missing_plugin_says_what_to_install():
    registry = Registry({"tflite": discover().backends["tflite"]})
    error = next(Router(Request("one"), ie.Config(), registry).candidates()).outcome
    assert isinstance(error, ie.BackendUnavailableError)
    assert "mlapi plugin is not installed. It comes with inference-engine" in str(error)


def test_a_route_is_a_frozen_snapshot():
    route = ie.route("one", fallback=["armnn/gpu"], op_backends={"ADD": "tflite"})
    assert route.options["op_backends"] == (("ADD", "tflite"),)
    assert {route, pickle.loads(pickle.dumps(route))} == {route}
    with pytest.raises(TypeError):
        route.options["threads"] = 2


def test_deciding_imports_no_runtime_and_no_cli_library(add):
    result = python(
        "import sys, inference_engine as ie\n"
        "for name in 'auto tflite one opencv armnn'.split(): ie.route(name, model=sys.argv[1])\n"
        "print(*{name.partition('.')[0] for name in sys.modules})",
        add,
    )
    loaded = set(result.stdout.split())
    assert "pluggy" in loaded
    assert not loaded & {"ai_edge_litert", "onert", "cv2", "typer", "rich", "PIL", "yaml", "cffi"}
