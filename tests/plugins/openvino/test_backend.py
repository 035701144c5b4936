"""OpenVINO on the CPU, and its refusals of the devices that are not here."""

import json
import os
import types

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import GraphBuilder, cases
from tests.onnx_models import over
from tests.support import cli, python, require, shared, shared_names

RANDOM = np.random.default_rng(0)
ROWS, WEIGHTS = RANDOM.normal(size=(8, 64)).astype("f"), RANDOM.normal(size=(64, 64)).astype("f")
RIGHT = ROWS.astype(float) @ WEIGHTS
BARE = {"verify": "no", "isolation": "none"}


@pytest.fixture(autouse=True)
def openvino():
    require("openvino", "onnxruntime")
    import openvino

    return openvino


@pytest.fixture
def dense(tmp_path):
    (tmp_path / "dense.onnx").write_bytes(over("y = MatMul(a, w)", [ROWS], w=WEIGHTS))
    return tmp_path / "dense.onnx"


@pytest.fixture
def ir(openvino, dense):
    openvino.save_model(openvino.Core().read_model(dense), dense.with_suffix(".xml"), False)
    return dense.with_suffix(".xml")


def error_of(session):
    return np.abs(session.run(ROWS)[0] - RIGHT).max()


def test_by_default_it_is_verified_float32_in_a_worker(dense):
    with ie.load(dense, "openvino") as session:
        route = session.route
        assert error_of(session) < 1e-4
        assert (route.isolation, route.options["verify"]) == ("process", "yes")
        assert any(reason.endswith("in float32.") for reason in route.reasons)


@pytest.mark.parametrize("key", ["allow_fp16", "fast_math"])
def test_the_route_says_whether_16_bit_floats_are_really_used(dense, key):
    with ie.load(dense, "openvino", **{key: True}) as session:
        error, route = error_of(session), session.route
    assert error < 0.5 and route.verified
    assert any(reason.endswith("float16.") for reason in route.reasons) == (error > 1e-4)
    assert route.fast_math == (key == "fast_math" and error > 1e-4)


def test_an_ir_is_compared_only_with_the_model_that_it_was_made_from(ir, dense):
    with ie.load(ir) as session:
        assert not session.route.verified
        assert session.route.options["verify"] == "no"
    described = ir.with_name("d.yaml")
    described.write_text("model: [dense.xml, dense.onnx]")
    with ie.load(described, "openvino") as session:
        assert (session.route.file, session.route.verified) == ("dense.xml", True)
    assert (
        cli("doctor", "--strict", "-b", "openvino", "-d", "cpu", "--models", ir.parent).returncode
        == 0
    )
    dense.write_bytes(over("y = MatMul(a, w)", [ROWS], w=WEIGHTS.T.copy()))
    with pytest.raises(ie.ModelError, match=r"dense.xml on openvino does not compute dense.onnx"):
        ie.load(described, "openvino")


def test_auto_chooses_it_only_for_its_own_format(dense, ir, add):
    runtimes = [ie.route(model=model).runtime for model in (add, dense, ir)]
    assert runtimes == ["tflite", "onnxruntime", "openvino"]


def test_an_ir_is_named_by_its_xml_by_both_files_or_by_a_descriptor(ir):
    ir.with_name("d.yaml").write_text("model: dense.xml")
    for model in (ir, [ir, ir.with_suffix(".bin")], ir.with_name("d.yaml")):
        with ie.load(model, **BARE) as session:
            assert error_of(session) < 1e-4
            assert list(map(str, session.inputs)) == ["float32[8,64]"]
            assert session.route.shares == {"openvino": 1}


def test_an_ir_with_the_wrong_weights_or_signature_is_refused(ir):
    tensors = "[{shape: [8, 32], dtype: float32}]"
    ir.with_name("d.yaml").write_text(f"model: dense.xml\ninputs: {tensors}\noutputs: {tensors}")
    with pytest.raises(ie.ModelError, match=r"to be float32\[8,64\], not float32\[8,32\]"):
        ie.load(ir.with_name("d.yaml"), **BARE)
    os.truncate(ir.with_suffix(".bin"), 100)
    with pytest.raises(ie.ModelError, match="Check both of its files"):
        ie.load(ir, **BARE)


def test_an_irs_state_lasts_until_reset(openvino, tmp_path):
    ops, x = openvino.opset13, openvino.opset13.parameter([2], np.float32)
    total = ops.add(x, ops.read_value(ops.constant(np.zeros(2, "f")), "total", np.float32, [2]))
    model = openvino.Model([ops.result(total)], [ops.assign(total, "total")], [x], "counter")
    openvino.save_model(model, tmp_path / "m.xml")
    with ie.load(tmp_path / "m.xml", **BARE) as session:
        assert session.stateful
        assert [session.run([1, 2])[0].tolist() for _ in range(2)] == [[1, 2], [2, 4]]
        session.reset()
        assert session.run([1, 2])[0].tolist() == [1, 2]


def test_integers_that_it_would_round_are_refused():
    graph = GraphBuilder()
    factors = [graph.input(name, [1], "int64") for name in "ab"]
    with ie.load(graph.build([graph.op("MUL", factors)]), "openvino", **BARE) as session:
        assert session.run([-(2**24)], [1])[0].tolist() == [-(2**24)]
        for value in (2**24 + 1, -(2**40), -(2**63)):
            with pytest.raises(ie.InputError, match="would round"):
                session.run([value], [1])


def test_float64_is_refused_and_not_computed_as_float32():
    with pytest.raises(ie.ModelError, match="type f64"):
        ie.load(over("y = Neg(a)", [np.float64([1])]), "openvino", **BARE)


@pytest.mark.parametrize(
    ("operator", "attribute", "wrong", "sound"),
    [
        ("Resize", "antialias", 1, 0),
        ("Resize", "keep_aspect_ratio_policy", "not_larger", "stretch"),
        ("Resize", "keep_aspect_ratio_policy", "not_smaller", "stretch"),
        ("RoiAlign", "mode", "max", "avg"),
        ("Attention", "left_window_size", 2, None),
    ],
)
def test_attributes_that_it_ignores_are_refused(dense, operator, attribute, wrong, sound):
    import onnx

    from inference_engine.runner import Model
    from inference_engine_ov.plugin import inference_engine_backends

    def prepare(value):
        model = onnx.load(dense)
        model.graph.node.append(onnx.helper.make_node(operator, [], [], **{attribute: value}))
        stored = Model(format="onnx", data=model.SerializeToString())
        return inference_engine_backends()[0].prepare(stored, "cpu", {})

    assert prepare(sound).format == "onnx"
    with pytest.raises(ie.ModelError, match=f"computes the {operator} with"):
        prepare(wrong)


@pytest.mark.parametrize("device", ["gpu", "npu"])
def test_a_device_that_is_not_here_is_refused_unless_the_cpu_is_allowed(
    openvino, dense, ini, device
):
    if any(name.startswith(device.upper()) for name in openvino.Core().available_devices):
        pytest.skip("this machine has one")
    config = ini("[NPU backend]\ntype = OPENVINO\n")
    with pytest.raises(ie.BackendUnavailableError, match=f"finds no {device.upper()}.*driver"):
        ie.load(dense, "auto" if device == "npu" else "openvino", device=device, config=config)
    with ie.load(dense, "openvino", device=f"{device},cpu", config=config, verify="no") as session:
        assert session.route.device == "cpu"


def test_the_npu_serves_in_half_precision_once_that_is_allowed(openvino, dense, ini, monkeypatch):
    """The real CPU plugin stands in for the NPU's."""
    real, asked = openvino.Core(), []

    def compile_model(graph, target, settings):
        asked.append((target, "INFERENCE_PRECISION_HINT" in settings))
        return real.compile_model(graph, "CPU", settings)

    facts = {"AVAILABLE_DEVICES": ["3720"], "FULL_DEVICE_NAME": "a double"}
    double = types.SimpleNamespace(
        read_model=real.read_model,
        compile_model=compile_model,
        get_property=lambda target, key: facts[key],
    )
    monkeypatch.setattr(openvino, "Core", lambda: double)
    text = "[NPU backend]\ntype = OPENVINO\n"
    with pytest.raises(ie.BackendUnavailableError, match="`allow fp16 = yes`"):
        ie.load(dense, device="npu", config=ini(text), **BARE)
    with ie.load(dense, device="npu", config=ini(f"{text}allow fp16 = yes"), **BARE) as session:
        route = session.route
        assert error_of(session) < 0.5
        assert (route.framework, route.shares) == ("mlapi", {"openvino/npu": 1})
        assert "OpenVINO computes on a double, in float16." in route.reasons
    assert asked == [("NPU", False)]


def test_its_telemetry_is_off_before_it_is_imported(dense):
    """The import is stopped, so that nothing is sent even if this fails."""
    code = """if True:
        import os, sys, inference_engine as ie
        del os.environ["OPENVINO_TELEMETRY_OPTOUT"]
        def stop(event, arguments):
            if event == "import" and arguments[0] == "openvino":
                sys.exit(f"opted out: {os.environ.get('OPENVINO_TELEMETRY_OPTOUT')}")
        sys.addaudithook(stop)
        ie.load(sys.argv[1], "openvino", verify="no", isolation="none")
    """
    assert python(code, dense).stderr.strip() == "opted out: 1"


def test_published_models_give_their_known_results():
    known = np.load(shared("inputs/mnist_test_data_0.npz"))
    with ie.load(shared("models/mnist.onnx"), "openvino", **BARE) as session:
        (scores,) = session.run(known["inputs"][None])
    np.testing.assert_allclose(scores.ravel(), known["outputs"].ravel(), rtol=1e-4, atol=1e-3)
    with ie.load(shared("models/resnet8_float.tflite"), "openvino", **BARE) as session:
        (scores,) = session.run(session.preprocess(shared("inputs/cat.bmp"), std=1))
    assert scores[0, 3] == pytest.approx(0.945, abs=0.005)


def test_an_older_converters_model_is_mended():
    path, found = shared("models/person_detect.tflite"), []
    for backend in ("tflite", "openvino"):
        with ie.load(path, backend, float_io=True, **BARE) as session:
            found += session.run(session.preprocess(shared("inputs/person.bmp")))
    np.testing.assert_allclose(*found, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", shared_names("cases/graphs/*.tflite"))
def test_edge_case_graphs_are_right_or_refused(name):
    data = np.load(shared(name).with_suffix(".npz"))
    inputs, outputs = ([data[key] for key in sorted(data) if key[0] == side] for side in "xy")
    with ie.load(shared(name), "openvino", **BARE) as session:
        if shared(name).stem in ("int32", "int64"):
            with pytest.raises(ie.InputError, match="would round"):
                session.run(*inputs)
            return
        for result, right in zip(session.run(*inputs), outputs, strict=True):
            np.testing.assert_allclose(result, right, atol=1e-5, strict=True)


@pytest.mark.slow
def test_compare_gives_it_a_row(tmp_path):
    done = cli("compare", cases.plain(tmp_path / "plain.onnx").model, "--json")
    assert done.returncode == 0, done.stderr
    rows = {(row["backend"], row["device"]): row for row in json.loads(done.stdout)["routes"]}
    assert rows["openvino", "cpu"]["status"] == "agrees"
