"""Nothing is called verified that was not compared, and a verdict ends with what it vouched for."""

import contextlib
import json
import os
import shutil

import numpy as np
import onnx
import pytest

import inference_engine as ie
from inference_engine.isolation import software
from inference_engine.testing import GraphBuilder
from inference_engine.tools.doctor import doctor
from tests.doubles.delegate import build_delegate
from tests.onnx_models import over
from tests.service.helpers import Service
from tests.support import DOUBLES, cli, compile_library, shared

pytestmark = pytest.mark.usefixtures("miswired")
slow = pytest.mark.slow
BOTH = pytest.mark.parametrize("how", [{}, pytest.param({"op_backends": "0:tflite"}, marks=slow)])


def test_a_route_is_verified_only_where_it_was_compared(add):
    for verify, verified in ("no", False), ("yes", True), ("yes", True):
        with ie.load(add, "miswired", verify=verify) as session:
            assert session.route.verified is session.route.to_dict()["verified"] is verified
    with ie.load(add, "miswired", op_fallback="tflite") as session:
        assert session.route.verified


@pytest.mark.parametrize("backend", ["tflite", "mlapi", "onnxruntime"])
def test_the_reference_too_is_verified_but_only_when_asked(add, backend):
    model = over("y = Add(a, a)", [np.float32([[1, 2]])]) if backend == "onnxruntime" else add
    with ie.load(model, backend) as plain, ie.load(model, backend, verify="strict") as checked:
        assert (plain.route.verified, checked.route.verified) == (False, True)


@pytest.fixture
def driver(tmp_path):
    """A delegate that adds through libdriver.so.1. Call it with an operator to install a driver."""
    source = (
        (DOUBLES / "delegate.c")
        .read_text()
        .replace("left[i] + right[i * stride]", "sum(left[i], right[i * stride])")
    )
    (tmp_path / "delegate.c").write_text(f"float sum(float, float);\n{source}")

    def install(operator, name="libdriver.so.1.0"):
        (tmp_path / "driver.c").write_text(
            f"float sum(float a, float b) {{ return a {operator} b; }}"
        )
        compile_library(tmp_path / "new", tmp_path / "driver.c", "-Wl,-soname,libdriver.so.1")
        os.utime(tmp_path / "new", (0, 0))  # As in an image with fixed times.
        (tmp_path / "new").rename(tmp_path / name)
        (tmp_path / "libdriver.so.1").unlink(missing_ok=True)
        (tmp_path / "libdriver.so.1").symlink_to(name)

    install("+")
    flags = f"-I{DOUBLES}", f'-DLOG="{tmp_path}/log"', f"-Wl,-rpath,{tmp_path}"
    install.delegate = compile_library(
        tmp_path / "libouter.so", tmp_path / "delegate.c", tmp_path / "libdriver.so.1", *flags
    )
    return install


def test_a_wrong_delegate_on_the_default_device_gets_a_worker_and_is_refused(add, driver, ini):
    config = ini(f"[TFLITE]\ndelegate = {driver.delegate}")
    assert ie.route("tflite", config=config).isolation == "process"
    driver("-")
    with pytest.raises(ie.ModelError, match="disagrees with tflite"):
        ie.load(add, config=config)


@BOTH
@pytest.mark.parametrize("name", ["libdriver.so.1.0", pytest.param("libdriver.so.1.1", marks=slow)])
def test_a_verdict_and_a_refusal_end_with_the_library_under_the_delegate(add, driver, how, name):
    def load():
        try:
            with ie.load(add, "tflite", delegate=driver.delegate, **how) as session:
                return session.route.verified, "from the cache" in session.route.reasons[-1]
        except ie.ModelError as error:
            return False, "from the cache" in str(error)

    assert [load(), load()] == [(True, False), (True, True)]
    driver("-", name)
    assert [load(), load()] == [(False, False), (False, True)]
    driver("+")
    assert load() == (True, False)


PLUGIN = """
from inference_engine.plugin import Backend, Probe, hookimpl
from inference_engine_tflite.runner import TFLiteRunner

class Scaled(TFLiteRunner):
    def run(self, inputs, out=None):
        return [FACTOR * y for y in super().run(inputs)]

@hookimpl
def inference_engine_backends():
    probe = lambda options: Probe(version="1")
    how = {"runner": f"{__name__}:Scaled", "formats": ["tflite"], "wants_verify": True}
    return [Backend(name="scaled", probe=probe, **how)]
"""


def test_a_verdict_ends_with_the_plugins_code_but_not_with_its_times(add, install_plugin, tmp_path):
    install_plugin("scaled", source=f"FACTOR = 1{PLUGIN}")
    (module,) = (tmp_path / "site").glob("*_scaled.py")
    ie.load(add, "scaled").close()
    os.utime(module, (5, 5))
    with ie.load(add, "scaled") as session:
        assert "from the cache" in session.route.reasons[-1]
    module.write_text(f"FACTOR = 2{PLUGIN}")
    shutil.rmtree(module.with_name("__pycache__"), ignore_errors=True)
    with pytest.raises(ie.ModelError, match="disagrees"):
        ie.load(add, "scaled")


def test_a_vendors_kernel_module_counts_as_a_driver(tmp_path, monkeypatch):
    (tmp_path / "galcore").mkdir()
    monkeypatch.setattr(software, "_MODULES", tmp_path / "modules")
    monkeypatch.setattr(software, "_MODULE_FOLDERS", tmp_path)

    def drivers(version, users, more=""):
        (tmp_path / "modules").write_text(f"{more}galcore 4096 {users} - Live 0x0 (PO)\n")
        (tmp_path / "galcore" / "srcversion").write_text(version)
        return software.drivers()

    assert drivers("A", 0) == drivers("A", 2, "usbhid 512 0 - Live 0x0\n") != drivers("B", 0)


def test_a_model_with_a_random_operator_is_not_compared_by_any_tool(tmp_path):
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [1, 32]) for name in "xy")
    nodes = [onnx.helper.make_node("RandomUniformLike", ["x"], ["r"], high=1e4)]
    graph = onnx.helper.make_graph(
        [*nodes, onnx.helper.make_node("Add", ["x", "r"], ["y"])], "g", [x], [y]
    )
    onnx.save(
        onnx.helper.make_model(
            graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 13)]
        ),
        model := tmp_path / "m.onnx",
    )
    result = cli("compare", model, "-b", "miswired")
    assert result.returncode == 0 and "agrees" not in result.stdout
    assert (
        "not compared" in result.stdout
        and 'To compare "y", name real inputs in `samples`' in result.stdout
    )
    with pytest.raises(ie.ModelError, match="not compared"):
        ie.load(model, "miswired", verify="strict")


@pytest.fixture
def dynamically_quantised(tmp_path):
    """Token ids, an embedding and three dense layers, quantised by ONNX Runtime's own tool."""
    from onnxruntime.quantization import quantize_dynamic

    random, helper = np.random.default_rng(0), onnx.helper
    weights = {f"w{n}": random.normal(0, 0.2, (64, 64)) for n in range(3)}
    weights["table"] = random.normal(0, 1, (100, 64))
    nodes = [helper.make_node("Gather", ["table", "ids"], ["h0"])]
    for n in range(3):
        nodes.append(helper.make_node("MatMul", [f"h{n}", f"w{n}"], [f"m{n}"]))
        nodes.append(helper.make_node("Tanh", [f"m{n}"], [f"h{n + 1}"]))
    ends = [
        [helper.make_tensor_value_info(*end)]
        for end in (("ids", 7, [1, 16]), ("h3", 1, [1, 16, 64]))
    ]
    constants = [onnx.numpy_helper.from_array(np.float32(w), name) for name, w in weights.items()]
    graph = helper.make_graph(nodes, "g", *ends, constants)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    quantize_dynamic(model, tmp_path / "m.onnx", op_types_to_quantize=["MatMul"])
    return tmp_path / "m.onnx"


@slow
def test_four_fifths_of_a_dynamically_quantised_models_outputs_is_refused(dynamically_quantised):
    with ie.load(dynamically_quantised, "miswired", kernels="other") as session:
        assert session.route.verified
    with pytest.raises(ie.ModelError, match="disagrees with onnxruntime"):
        ie.load(dynamically_quantised, "miswired", fault="four fifths")


@slow
def test_zeros_for_a_compiled_model_fail_a_strict_doctor_and_its_known_answer(tmp_path, ini):
    (models := tmp_path / "models").mkdir()
    model = shutil.copy(shared("models/mobilenet_v1_0.25_128_quant_edgetpu.tflite"), models)
    text = f"[TFLITE]\ndelegate = {build_delegate(tmp_path, first=1, flags=1).path}\n"
    for arguments in ({"model": model}, {"folders": [str(models)]}):
        lenient, strict = (
            doctor(str(ini(text)), backend="tflite", device="cpu", strict=s, **arguments)
            for s in (False, True)
        )
        report = json.dumps(strict.to_dict())
        assert "was not compared" in report and "`samples`" in report
        assert strict.failures != lenient.failures and "not compared" in strict.failures[-1]

    with ie.load(shared("models/mobilenet_v1_0.25_128_quant.tflite")) as plain:
        x = plain.preprocess(shared("inputs/parrot.jpg"))
        np.savez(tmp_path / "parrot.npz", input=x, output=plain.run(x)[0])
    with pytest.raises(ie.ModelError, match=r"disagrees with the known answer on parrot\.npz"):
        ie.load(model, config=ini(f"{text}[model *]\nsamples = parrot.npz"))


def test_a_constant_output_counts_beside_one_that_varies(tmp_path):
    graph = GraphBuilder()
    outputs = [graph.op("NEG", [graph.input("x", [1, 4])]), graph.constant(np.float32([7]))]
    with ie.load(graph.save(tmp_path / "m.tflite", outputs), "miswired") as session:
        assert session.route.verified


@slow
def test_an_app_learns_through_the_service_whether_its_route_is_verified(add):
    with contextlib.closing(Service()) as service:
        service.start()
        with service.load(add, verify="yes") as checked, service.load(add) as plain:
            assert (checked.route.verified, plain.route.verified) == (True, False)


def test_a_plugins_code_includes_its_subpackages(tmp_path, monkeypatch):
    (tmp_path / "vendor_x" / "ops").mkdir(parents=True)
    files = [tmp_path / "vendor_x" / name for name in ("__init__.py", "ops/post.py", "runner.py")]
    for file in files:
        file.touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert sorted(software.sources("vendor_x.runner")) == list(map(str, files))
