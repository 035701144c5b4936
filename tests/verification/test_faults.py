"""Verification fails closed: what the machine did is never taken for a verdict."""

import re
import sys

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.errors import InferenceEngineError
from inference_engine.plans.compiler import Compiler
from inference_engine.testing import GraphBuilder
from inference_engine.verification import faults
from tests.onnx_models import over
from tests.plans.graphs import FOUR, X, chain
from tests.support import python, require

#: The two ways in which a model is checked at load.
BOTH = pytest.mark.parametrize("how", [{"verify": "yes"}, {"op_fallback": "beta"}], ids=repr)
slow = pytest.mark.slow


@pytest.fixture
def load(install_plugin, ini, cache, tmp_path, monkeypatch):
    install_plugin("doubles", module="tests.plans.doubles")
    monkeypatch.setattr(faults, "_PAUSES", (0, 0))
    four = chain(tmp_path / "four.tflite", "ADD", "MUL", "NEG", "SUB")
    return lambda text="", model=four, **options: ie.load(
        model, "alpha", config=ini(text), **options
    )


def verdicts(cache):
    return [*cache.glob("verdicts/*"), *cache.glob("plans/*")]


def flaky_python(path, action, times):
    """An interpreter that does this in place of starting, the first so many times."""
    path.write_text(
        f"#!/bin/sh\necho >> {path}.starts\nif [ $(wc -l < {path}.starts) -le {times} ]; then "
        f'{action}; fi\nexec {sys.executable} "$@"\n'
    )
    path.chmod(0o755)
    return path


@BOTH
@pytest.mark.parametrize(
    "action", ["kill -KILL $$", pytest.param("kill -SEGV $$", marks=slow), "exit 1"]
)
def test_a_reference_that_cannot_start_refuses_the_load_and_nothing_is_cached(
    load, cache, tmp_path, how, action
):
    text = f"[TFLITE]\npython = {flaky_python(tmp_path / 'python', action, 99)}"
    with pytest.raises(ie.ModelError, match=r"cannot be verified, because the reference") as caught:
        load(text, **how)
    assert caught.value.transient and not verdicts(cache)
    assert (tmp_path / "python.starts").read_text().count("\n") >= 3


def test_a_reference_whose_runtime_is_broken_refuses_the_load(cache, tmp_path, monkeypatch):
    require("opencv")
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('no libm')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ie.ModelError, match="no libm") as caught:
        ie.load(over("y = Neg(a)", [X]), "opencv")
    assert "install" in caught.value.advice and not verdicts(cache)


@BOTH
def test_a_reference_that_is_killed_once_is_tried_again(load, tmp_path, how):
    text = f"[TFLITE]\npython = {flaky_python(tmp_path / 'python', 'kill -KILL $$', 1)}"
    with load(text, **how) as session:
        assert session.route.reasons[-1].startswith("Verified")


@slow
@BOTH
@pytest.mark.parametrize(
    ("fault", "remembered"),
    [("ENOSPC", False), ("EMFILE", False), ("SIGTERM", False), ("EINVAL", True), ("SIGSEGV", True)],
)
def test_verify_and_the_prober_agree_on_what_is_a_passing_fault(
    load, cache, tmp_path, monkeypatch, how, fault, remembered
):
    """Whatever the message says: here it claims the opposite."""
    monkeypatch.setattr(Compiler, "_versioned", True)  # Else no refusal is remembered.
    words = "no such kernel" if not remembered else "No space left on device at its load timeout"
    (tmp_path / "busy").touch()
    text = f"[ALPHA]\nfails = {fault}\ncomplaint = {words}\ntrigger = ./busy\nlog = ./log"
    with pytest.raises(ie.ModelError) as caught:
        load(text, **how)
    assert (caught.value.transient, bool(verdicts(cache))) == (not remembered, remembered)
    (tmp_path / "busy").unlink()
    if not remembered:
        assert len((tmp_path / "log").read_text().splitlines()) == 3
        with load(text, **how) as session:
            assert session.route.shares == {"alpha": 4}


@pytest.mark.parametrize(
    ("kind", "fields", "attempts", "seconds"),
    [
        (ie.ModelError, {}, 1, float("inf")),
        (ie.ModelError, {"transient": True}, 3, 0),
        (ie.BackendCrashError, {"signal": 11}, 1, 600),
        (ie.BackendCrashError, {"signal": 15}, 3, 0),
        (ie.InferenceTimeoutError, {"limit": "timeout"}, 1, 600),
        (ie.InferenceTimeoutError, {"limit": "load timeout"}, 1, 0),
        (ie.BackendUnavailableError, {}, 1, 0),
    ],
)
@pytest.mark.parametrize("words", ["", "load timeout", "SIGKILL: needs more memory than is free"])
def test_rewording_a_message_changes_neither_retries_nor_the_cache(
    monkeypatch, kind, fields, attempts, seconds, words
):
    monkeypatch.setattr(faults, "_PAUSES", (0, 0))
    made = []

    def attempt():
        made.append(kind(words, **fields))
        raise made[-1]

    with pytest.raises(InferenceEngineError):
        faults.retried(attempt)
    assert (len(made), faults.lifetime(made[-1])) == (attempts, seconds)


LIMITED = """
import resource, sys, inference_engine as ie
kind = getattr(resource, sys.argv[2])
resource.setrlimit(kind, (int(sys.argv[3]), resource.getrlimit(kind)[1]))
try:
    print("loaded", ie.load(sys.argv[1], sys.argv[4], **eval(sys.argv[5])).route.shares)
except ie.InferenceEngineError as error:
    print("refused", error)
"""


@slow
@pytest.mark.parametrize("descriptors", [12, 16, 20, 24])
def test_a_wrong_route_never_loads_for_want_of_descriptors(faulty, add, cache, descriptors):
    options = {"verify": "yes", "plant": "shifted", "isolation": "process"}
    result = python(LIMITED, add, "RLIMIT_NOFILE", descriptors, "faulty", options)
    assert result.stdout.startswith("refused"), result.stderr
    with pytest.raises(ie.ModelError, match="disagrees with tflite"):
        ie.load(add, "faulty", **options)


@slow
def test_no_room_for_temporary_files_is_not_taken_for_an_operators_fault(tmp_path, cache):
    require("one")
    model, options = chain(tmp_path / "m.tflite", "ADD", "NEG"), {"op_fallback": "tflite"}
    with pytest.MonkeyPatch.context() as patch:
        (tmp_path / "sitecustomize.py").write_text(
            "import errno, tempfile\n"
            "def full(*a, **k): raise OSError(errno.ENOSPC, 'No space left on device')\n"
            "tempfile.mkdtemp = full\n"
        )
        patch.setenv("PYTHONPATH", str(tmp_path))
        with pytest.raises(ie.InferenceEngineError, match="No space left") as caught:
            ie.load(model, "one", **options)
    assert caught.value.transient and not verdicts(cache)
    with ie.load(model, "one", **options) as session:
        assert session.route.shares == {"one": 2}


def test_a_verdict_of_another_release_is_not_trusted(load, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("inference_engine.cache.findings.VERSION", "0.1.0")
        load(verify="yes").close()
    with load(verify="yes") as session:
        assert "from the cache" not in session.route.reasons[-1]


@BOTH
def test_the_cache_key_of_the_ini_places_the_verdicts(load, cache, tmp_path, how):
    load("[DEFAULT]\ncache = ./kept", **how).close()
    assert len(verdicts(tmp_path / "kept")) == 1 and not cache.exists()
    (tmp_path / "kept").rename(tmp_path / "moved")
    with load(cache=tmp_path / "moved", **how) as session:
        assert f"from the cache in {tmp_path / 'moved'}" in session.route.reasons[-1]
        assert session.run(X)[0].tolist() == FOUR


def test_what_no_reference_can_run_loads_with_a_warning_unless_strict(
    install_plugin, tmp_path, caplog, cache
):
    install_plugin("opaque", module="tests.plans.opaque")
    (model := tmp_path / "m.times").write_text("3")
    for _ in range(2):  # The second time from the cache.
        caplog.clear()
        ie.load(model, "opaque", verify="yes").close()
        assert re.search(r"m.times is not verified on opaque.*no backend is the ref", caplog.text)
        with pytest.raises(ie.ModelError, match=r"verify = strict refuses m.times"):
            ie.load(model, "opaque", verify="strict")


@pytest.mark.parametrize("more", [{}, pytest.param({"op_fallback": "beta"}, marks=slow)], ids=repr)
def test_strict_refuses_a_model_whose_outputs_ignore_every_trial(load, tmp_path, more):
    graph = GraphBuilder()
    y = graph.op("MUL", [graph.input("x", [1, 4]), graph.constant(np.float32([0]))])
    model = graph.save(tmp_path / "zero.tflite", [graph.op("ABS", [y])])
    with pytest.raises(ie.ModelError, match="no trial input changes its outputs"):
        load(model=model, verify="strict", **more)
    load(verify="strict", **more).close()


@BOTH
def test_a_file_that_the_reference_finds_damaged_is_refused(tmp_path, cache, how):
    """onert would read the missing weights from whatever lies after them."""
    require("one")
    graph = GraphBuilder()
    weights = graph.constant(np.ones((1, 64), np.float32))
    buffer = graph.model.buffers[graph.graph.tensors[weights].buffer]
    buffer.data = buffer.data[:16]
    model = graph.save(
        tmp_path / "m.tflite", [graph.op("ADD", [graph.input("x", [1, 64]), weights])]
    )
    with pytest.raises(ie.ModelError, match="damaged"):
        ie.load(
            model, "one", **{key: value.replace("beta", "tflite") for key, value in how.items()}
        )


def test_an_option_of_type_path_can_be_verified(install_plugin, add, tmp_path, cache):
    install_plugin(
        "pathy",
        source="""
        from pathlib import Path
        from inference_engine.plugin import Backend, Option, hookimpl

        @hookimpl
        def inference_engine_backends():
            runner = "inference_engine_tflite.runner:open_tflite"
            options = [Option(name="home", type=Path)]
            return [Backend(name="pathy", runner=runner, formats={"tflite"}, options=options)]
        """,
    )
    for cached in (False, True):
        with ie.load(add, "pathy", verify="yes", home=tmp_path) as session:
            assert session.route.options["home"] == tmp_path
            assert "Verified" in session.route.reasons[-1]
            assert ("from the cache" in session.route.reasons[-1]) == cached
