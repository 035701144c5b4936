"""A model that was compiled for one NPU runs there, and is refused elsewhere by that NPU's name."""

import importlib.util

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.models.schema import pack, unpack
from inference_engine.testing import GraphBuilder
from tests.doubles.delegate import build_delegate, chain_model
from tests.support import DIGITS, cli, missing, python, quantized_model, shared

X = np.array([[1, 2, 3, 4]], np.float32)
MARKERS = {
    "edgetpu-custom-op": "EDGETPU",
    "ethos-u": "ETHOSU",
    "NeutronGraph": "NEUTRON",
    "vsi-npu": "VIVANTE",
}


def vela(model, directory):
    """What Arm's real compiler makes of a model, for the i.MX 93."""
    if importlib.util.find_spec("ethosu") is None:
        missing("ethos-u-vela is not installed")
    arguments = [model, "--accelerator-config", "ethos-u65-256", "--output-dir", directory]
    done = python("import sys, ethosu.vela.vela as v; sys.exit(v.main())", *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    (compiled,) = directory.glob("*_vela.tflite")
    return compiled


@pytest.mark.parametrize(("marker", "npu"), MARKERS.items())
def test_it_runs_on_its_own_npu_even_unasked_and_on_no_other_route(board, tmp_path, marker, npu):
    model = chain_model(tmp_path / "m.tflite", marker)
    delegate = build_delegate(tmp_path, "libdouble.so", custom=marker, flags=1)
    for row in npu, "DELEGATE":
        asked = None if row == npu else "npu"
        with ie.load(model, device=asked, config=board(delegate, type=row)) as session:
            assert session.run(X)[0].tolist() == [[4, 5, 6, 7]]
    with pytest.raises(ie.ModelError, match=f'for the {npu} NPU.*Ask for device="npu"'):
        ie.load(model, device="cpu", config=board(delegate, type=npu))
    for backend, device in ("auto", "npu"), ("auto", None), ("one", None), ("opencv", "gpu"):
        with pytest.raises(ie.ModelError, match=f'for the {npu} NPU.*"{marker}".*type = {npu}'):
            ie.load(model, backend, device, config=board(delegate, type="TEFLON"))


def test_a_marker_that_no_operator_uses_means_nothing(tmp_path):
    graph = GraphBuilder()
    x = graph.input("ethos-u", [1, 4])
    y = graph.op("ADD", [x, x])
    graph.op("ethos-u", [x])
    tree = unpack(graph.build([y]), "tflite")
    del tree.subgraphs[0].operators[-1]
    assert ie.route(model=pack(tree, "tflite")).runtime == "tflite"


def test_corals_published_model_is_known_for_what_it_is(board, tmp_path):
    model = shared("models/mobilenet_v1_0.25_128_quant_edgetpu.tflite")
    delegate = build_delegate(tmp_path, "libedgetpu.so.1", custom="edgetpu-custom-op", flags=1)
    with ie.load(model, device="npu", config=board(delegate, type="EDGETPU")) as session:
        assert session.route.shares == {"libedgetpu.so.1": 1}
    with pytest.raises(ie.ModelError, match="compiled for the EDGETPU NPU"):
        ie.load(model, device="npu", config=board(delegate, type="ETHOSU"))


def test_velas_output_goes_to_the_ethos_u_with_the_tensors_of_its_source(board, tmp_path):
    source = quantized_model(tmp_path / "m.tflite")
    compiled = vela(source, tmp_path / "out")
    delegate = build_delegate(tmp_path, "libethosu_delegate.so", custom="ethos-u", flags=1)
    config = board(delegate, type="ETHOSU")
    with ie.load(compiled, device="npu", config=config) as npu, ie.load(source) as cpu:
        assert npu.route.shares == {"libethosu_delegate.so": 1}
        assert (npu.inputs, npu.outputs) == (cpu.inputs, cpu.outputs)
    with pytest.raises(ie.ModelError, match="compiled for the ETHOSU NPU"):
        ie.load(compiled)


def test_velas_output_for_a_float_model_does_not_pass_for_the_npu(board, tmp_path):
    compiled = vela(DIGITS / "digits.tflite", tmp_path / "out")
    delegate = build_delegate(tmp_path, "libethosu_delegate.so", custom="ethos-u", flags=1)
    with pytest.raises(ie.ModelError, match=r"took none.*Quantise the model to int8"):
        ie.load(compiled, device="npu", config=board(delegate, type="ETHOSU"))


def test_velas_output_serves_an_app_that_has_the_float_model(board, tmp_path):
    graph = GraphBuilder()
    x = graph.input("x", [1, 4])
    app = graph.save(tmp_path / "app.tflite", [graph.op("ADD", [x, x], name="y")])
    compiled = vela(quantized_model(tmp_path / "m.tflite"), tmp_path / "out")
    delegate = build_delegate(tmp_path, "libethosu_delegate.so", custom="ethos-u", flags=1)
    section = "[model app.tflite]", f"compiled = {compiled}"
    config = board(delegate, *section, type="ETHOSU", verify=None)
    with ie.load(app, device="npu", config=config, verify="no") as session:
        assert session.route.shares == {"libethosu_delegate.so": 1}
        assert (session.route.file, session.run(X)[0].dtype) == ("m_vela.tflite", np.float32)
    # The double cannot compute Vela's commands, and verification must notice that.
    with ie.load(app, device="npu,cpu", config=config) as session:
        assert "m_vela.tflite on ethosu/npu does not compute app.tflite" in session.route.reasons[0]
        assert session.run(X)[0].tolist() == [[2, 4, 6, 8]]
    with pytest.raises(ie.ModelError, match=r"m_vela.tflite was compiled for the ETHOSU NPU"):
        ie.load(app, device="npu", config=board(delegate, *section, type="NEUTRON"))


@pytest.mark.parametrize("order", [1, -1])
def test_each_route_takes_its_own_file_of_a_descriptor(board, tmp_path, order):
    files = {"plain": "ADD", "ethos": "ethos-u", "coral": "edgetpu-custom-op"}
    for name, operator in files.items():
        chain_model(tmp_path / f"{name}.tflite", operator)
    described = tmp_path / "m.yaml"
    described.write_text(f"model: {[f'{name}.tflite' for name in files][::order]}")
    delegate = build_delegate(tmp_path, "libdouble.so", custom="edgetpu-custom-op", flags=1)
    config = board(delegate, type="EDGETPU", verify=None)
    for device, file in ("npu", "coral.tflite"), ("cpu", "plain.tflite"):
        with ie.load(described, device=device, config=config) as session:
            assert (session.route.file, session.route.verified) == (file, device == "npu")
            assert session.run(X)[0].tolist() == [[4, 5, 6, 7]]
    with ie.load(described, device="npu", config=board(build_delegate(tmp_path))) as session:
        assert session.route.file == "plain.tflite"
    chain_model(tmp_path / "plain.tflite", "MUL")
    with pytest.raises(ie.ModelError, match=r"coral.tflite on edgetpu/npu does not compute plain"):
        ie.load(described, device="npu", config=config)


def test_doctor_passes_an_npu_that_takes_only_compiled_models(board, tmp_path):
    delegate = build_delegate(tmp_path, "libedgetpu.so.1", custom="edgetpu-custom-op", flags=1)
    done = cli("doctor", "-d", "npu", "-c", board(delegate, type="EDGETPU"))
    assert done.returncode == 0, done.stdout
    assert "it takes only compiled ones" in done.stdout
