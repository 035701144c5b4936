import logging
import time

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.plans.compiler import Compiler
from inference_engine.testing import GraphBuilder
from inference_engine.verification.reference import Reference
from tests.plans.graphs import FOUR, X, accumulator, chain, half_weights, loop


def reasons(session):
    return "\n".join(session.route.reasons)


def layout(session):
    return [
        (step.backend, list(step.operations)) for step in session._runner.serving.runner.plan.steps
    ]


@pytest.mark.parametrize(
    ("pins", "segments"),
    [
        ("MUL:beta", [("alpha", [0]), ("beta", [1]), ("alpha", [2, 3])]),
        ("mul:beta, 2:beta", [("alpha", [0]), ("beta", [1, 2]), ("alpha", [3])]),
        ("3:gamma, SUB:beta", [("alpha", [0, 1, 2]), ("gamma", [3])]),
        ("ADD:alpha/gpu", [("alpha/gpu", [0]), ("alpha", [1, 2, 3])]),
    ],
)
def test_pins_place_operators_by_type_or_index(load, four, pins, segments):
    session = load(four, f"[ALPHA]\nop backends = {pins}")
    assert layout(session) == segments
    assert sum(session.route.shares.values()) == 4
    assert "as op backends pins" in reasons(session)
    assert session.run(X)[0].tolist() == FOUR


@pytest.mark.parametrize("pins", ["CONV_2D:beta", "edgetpu-custom-op:beta", "MUL:alpha"])
def test_pins_that_move_nothing_make_no_plan(load, four, pins):
    session = load(four, op_backends=pins)
    assert type(session._runner.serving.runner).__name__ == "Double"
    assert session.route.shares == {"alpha": 4}
    assert "op backends pins" in reasons(session)


@pytest.mark.parametrize(
    ("pins", "complaint"),
    [
        ("CONV2D:beta", "Did you mean CONV_2D?"),
        ("4:beta", "four.tflite has 4, numbered from 0"),
        ("-1:beta", "pins operator -1"),
    ],
)
def test_a_slip_in_a_pin_is_a_config_error(load, four, pins, complaint):
    with pytest.raises(ie.ConfigError, match=complaint):
        load(four, op_backends=pins)


def test_a_pin_to_a_backend_that_refuses_the_operator_does_not_fall_back_unasked(load, four):
    with pytest.raises(ie.ModelError, match=r"beta cannot load operator 1 \(MUL\) of four.tflite"):
        load(four, "[BETA]\nrefuses = MUL", op_backends="MUL:beta")


def test_an_operator_in_a_backends_complaint_is_numbered_as_in_the_whole_model(load, four):
    with pytest.raises(ie.ModelError, match=r"operators 2-3 of four.tflite: operator 3 \(SUB\)"):
        text = "[BETA]\nrefuses = SUB\ncomplaint = operator {last} (SUB) is unknown"
        load(four, text, op_backends="NEG:beta, SUB:beta")


def test_a_format_that_cannot_be_cut_says_so(load, install_plugin, tmp_path):
    install_plugin("opaque", module="tests.plans.opaque")
    (tmp_path / "m.times").write_text("3")
    session = load(tmp_path / "m.times", backend="opaque", op_fallback="tflite")
    assert "The times format cannot be split" in reasons(session)
    assert session.run(X)[0].tolist() == [[-3, 0, 3, 6]]


def test_pins_cannot_leave_a_gpu_request_on_the_cpu(load, add):
    with pytest.raises(ie.ModelError, match="leaves alpha/gpu no operator"):
        load(add, device="gpu", op_backends="ADD:tflite")


def test_unpacking_weights_does_not_excuse_pins_that_idle_a_gpu(load, tmp_path):
    with pytest.raises(ie.ModelError, match="leaves alpha/gpu no operator"):
        load(half_weights(tmp_path / "m"), device="gpu", op_backends="ADD:tflite, NEG:tflite")


def test_a_pinned_backend_that_wants_verification_gets_it(load, four):
    with pytest.raises(ie.ModelError, match=r"alpha with beta miscomputes four.tflite"):
        load(four, "[BETA]\nmiscomputes = MUL\nverify = yes", op_backends="MUL:beta")


def test_a_pin_carries_along_what_shares_its_state(load, tmp_path):
    model = accumulator(tmp_path / "m.tflite")
    assert layout(load(model, op_backends="ADD:beta"))[1] == ("beta", [1, 2, 3, 4, 5])
    with pytest.raises(ie.ConfigError, match=r"operators 1-5 .* must stay together"):
        load(model, op_backends="3:beta, 5:gamma")


def test_control_flow_moves_whole(load, tmp_path):
    session = load(loop(tmp_path / "m.tflite"), "[ALPHA]\nrefuses = WHILE", op_fallback="tflite")
    assert layout(session) == [("alpha", [0]), ("tflite", [1]), ("alpha", [2])]
    assert session.run(X)[0].tolist() == [[8, 0, 8, 16]]


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("refuses = MUL", "alpha refuses it: no such kernel"),
        ("crashes = MUL", "alpha crashes on it: The alpha worker"),
        ("miscomputes = MUL", 'alpha miscomputes it: output "t3" differs by'),
        ("hangs = MUL\ntimeout = 4", "alpha hangs on it: no result within 5 s"),
    ],
)
def test_op_fallback_takes_just_the_faulty_operator(load, four, caplog, setting, said):
    with caplog.at_level(logging.WARNING, "inference_engine"):
        session = load(four, f"[ALPHA]\n{setting}\nop fallback = TFLITE")
    assert session.route.shares == {"alpha": 3, "tflite": 1}
    assert "operators: alpha 3, tflite 1" in str(session.route)
    for text in (reasons(session), caplog.text):
        assert f"tflite takes MUL (operator 1), as {said}" in text
    assert session.run(X)[0].tolist() == FOUR


def test_an_error_that_the_outputs_hide_is_still_found(load, tmp_path):
    builder = GraphBuilder()
    x = builder.input("x", [1, 4])
    y = builder.op("MINIMUM", [builder.op("ABS", [x]), builder.constant(np.float32([0]))])
    model = builder.save(tmp_path / "m.tflite", [y])
    session = load(model, "[ALPHA]\nmiscomputes = ABS", op_fallback="tflite")
    assert layout(session) == [("tflite", [0]), ("alpha", [1])]


def test_fallbacks_are_tried_in_order_after_a_pin(load, four):
    text = "[ALPHA]\nrefuses = MUL NEG\n[BETA]\nmiscomputes = NEG\n[GAMMA]\nrefuses = SUB"
    session = load(four, text, op_fallback="beta, tflite", op_backends="SUB:gamma")
    assert layout(session) == [("alpha", [0]), ("beta", [1]), ("tflite", [2]), ("beta", [3])]
    assert "alpha refuses it and beta miscomputes it" in reasons(session)
    assert session.run(X)[0].tolist() == FOUR


def test_an_operator_that_is_wrong_only_in_company_is_moved(load, four):
    session = load(four, "[ALPHA]\nmiscomputes together = ADD NEG", op_fallback="tflite")
    assert layout(session) == [("alpha", [0, 1]), ("tflite", [2]), ("alpha", [3])]
    assert "not alone, but within the plan" in reasons(session)
    assert session.run(X)[0].tolist() == FOUR


@pytest.mark.slow
def test_a_hang_that_needs_company_is_found_long_before_the_load_timeout(
    load, tmp_path, monkeypatch
):
    monkeypatch.setattr("inference_engine.plans.probing._HUNG_RATIO", 0)
    model = chain(tmp_path / "m.tflite", "ADD", "NEG")
    session = load(model, "[ALPHA]\nhangs together = ADD NEG\ntimeout = 4", op_fallback="tflite")
    assert layout(session) == [("alpha", [0]), ("tflite", [1])]
    assert "alpha hangs on it: not alone" in reasons(session)


def test_many_faults_in_company_are_repaired_by_type(load, tmp_path):
    model = chain(tmp_path / "m.tflite", *["ADD", "NEG"] * 8)
    session = load(model, "[ALPHA]\nmiscomputes together = ADD NEG", op_fallback="tflite")
    assert session.route.shares == {"alpha": 8, "tflite": 8}
    assert session.run(X)[0].tolist() == X.tolist()


@pytest.mark.parametrize("setting", ["", "refuses alone = MUL"])
def test_a_model_that_the_backend_runs_whole_gets_no_plan(load, four, setting):
    session = load(four, f"[ALPHA]\n{setting}", op_fallback="tflite")
    assert type(session._runner.serving.runner).__name__ == "Double"
    assert "Verified: it agrees with tflite" in reasons(session)


def test_outdated_shapes_in_the_file_do_not_make_the_fallback_refuse(load, tmp_path):
    builder = GraphBuilder()
    outdated = builder.op("NEG", [builder.input("x", [2, 4])], [1, 4])
    output = builder.op("ADD", [positive := builder.op("ABS", [outdated], [2, 4]), positive])
    model = builder.save(tmp_path / "m.tflite", [output])
    session = load(model, "[ALPHA]\nrefuses = NEG ABS", op_fallback="tflite")
    assert session.route.shares == {"alpha": 1, "tflite": 2}
    assert session.run(np.full((2, 4), 3.0))[0].tolist() == [[6] * 4] * 2


def test_a_backend_that_takes_no_operator_is_a_refusal(load, four):
    text = "[ALPHA]\nrefuses = ADD MUL\nmiscomputes = NEG SUB\nop fallback = TFLITE"
    with pytest.raises(ie.ModelError, match=r"alpha can take no operator of four.tflite"):
        load(four, text)
    assert load(four, text, fallback="beta").route.shares == {"beta": 4}


def test_unpacking_weights_is_no_share_of_the_work(load, tmp_path):
    with pytest.raises(ie.ModelError, match="can take no operator"):
        load(half_weights(tmp_path / "m"), "[ALPHA]\nrefuses = ADD NEG", op_fallback="tflite")


def test_an_operator_that_nobody_takes_is_named_with_every_cause(load, tmp_path):
    with pytest.raises(ie.ModelError) as caught:
        load(chain(tmp_path / "m.tflite", "ADD", "Mystery", "NEG"), op_fallback="tflite, vivante")
    lines = [line.strip() for line in str(caught.value).splitlines()]
    assert lines[0] == "No backend can run operator 1 (Mystery) of m.tflite:"
    assert lines[1].startswith("- alpha refuses it")
    assert lines[2].startswith("- tflite refuses it")
    assert lines[-1].startswith("op fallback passes over vivante: This platform has no NPU")


def test_a_circle_is_split_over_backends_that_read_only_tflite(load, install_plugin, tmp_path):
    install_plugin(
        "rounded",
        source="""
        from dataclasses import replace
        from inference_engine.plugin import Backend, hookimpl
        from tests.plans import doubles

        def prepare(model, device, options):
            assert model.format == "circle"
            data = bytearray(model.data)
            data[4:8] = b"TFL3"
            return replace(model, data=bytes(data))

        @hookimpl
        def inference_engine_backends():
            alpha = doubles.inference_engine_backends()[0]
            return [replace(alpha, name="rounded", formats={"circle"}, prepare=prepare)]
        """,
    )
    builder = GraphBuilder("circle")
    builder.model.version = 3  # So that the double's LiteRT takes it.
    y = builder.op("NEG", [builder.op("ABS", [builder.input("x", [1, 4])])])
    model = builder.save(tmp_path / "m.circle", [y])
    session = load(model, "[ROUNDED]\nmiscomputes = NEG", "rounded", op_fallback="tflite")
    assert layout(session) == [("rounded", [0]), ("tflite", [1])]
    assert session.run(X)[0].tolist() == [[-1, 0, -1, -2]]


class TestCache:
    TEXT = "[ALPHA]\nrefuses = MUL\nop fallback = TFLITE\nlog = ./log\nversion file = ./version"

    @pytest.fixture
    def opened(self, load, four, tmp_path):
        """Loads, and returns the models that alpha was asked to open meanwhile."""
        (tmp_path / "version").write_text("1")

        def opened(text=self.TEXT, model=four):
            (tmp_path / "log").write_text("")
            assert load(model, text).route.shares == {"alpha": 3, "tflite": 1}
            return (tmp_path / "log").read_text().splitlines()

        assert "MUL" in opened()
        return opened

    def test_a_second_load_opens_only_the_segments(self, opened):
        assert opened() == ["ADD", "NEG SUB"]

    def test_other_settings_are_probed_anew(self, opened):
        assert "MUL" in opened(self.TEXT + "\nthreads = 2")

    def test_other_bytes_at_the_same_path_are_probed_anew(self, opened, four):
        assert "MUL" in opened(model=chain(four, "MUL", "ADD", "NEG", "SUB"))

    def test_another_version_of_the_runtime_is_probed_anew(self, opened, tmp_path):
        (tmp_path / "version").write_text("2")
        assert "MUL" in opened()
        assert opened() == ["ADD", "NEG SUB"]

    def test_a_new_version_that_refuses_the_remembered_plan_is_probed_anew(
        self, opened, load, four, tmp_path
    ):
        (tmp_path / "version").write_text("2 without SUB")
        session = load(four, self.TEXT)
        assert session.route.shares == {"alpha": 2, "tflite": 2}
        assert session.run(X)[0].tolist() == FOUR

    def test_a_refusal_does_not_outlast_the_fallback_that_caused_it(self, load, four, tmp_path):
        text = "[TFLITE]\nop fallback = ALPHA\n[ALPHA]\nversion file = ./version"
        (tmp_path / "version").write_text("1 without MUL")
        options = {"backend": "tflite", "op_backends": "MUL:alpha"}
        with pytest.raises(ie.ModelError, match="No backend can run operator 1"):
            load(four, text, **options)
        (tmp_path / "version").write_text("2")
        assert load(four, text, **options).route.shares == {"tflite": 3, "alpha": 1}

    @pytest.fixture
    def wait(self, monkeypatch):
        """Lets ten minutes pass. The doubles count as telling their versions, like real plugins."""
        monkeypatch.setattr(Compiler, "_versioned", True)
        clock = time.time
        return lambda: monkeypatch.setattr(time, "time", lambda: clock() + 600)

    @pytest.mark.parametrize("setting", ["op fallback = TFLITE", "op backends = 0:ALPHA"])
    def test_a_refusal_for_a_crash_is_kept_for_a_while(self, load, add, tmp_path, wait, setting):
        text = f"[ALPHA]\ncrashes = ADD\ntrigger = ./busy\nverify = yes\n{setting}"
        (tmp_path / "busy").touch()
        with pytest.raises(ie.ModelError, match="crashes on"):
            load(add, text)
        (tmp_path / "busy").unlink()
        with pytest.raises(ie.ModelError, match=r"from the cache in /.*plans"):
            load(add, text)
        wait()
        assert load(add, text).route.shares == {"alpha": 1}

    def test_a_plain_refusal_and_a_working_plan_are_kept_for_good(self, load, add, four, wait):
        refuses, crashes = "[ALPHA]\nrefuses = ADD", "[ALPHA]\ncrashes = ADD"
        load(add, refuses, op_fallback="tflite", fallback="beta")
        load(four, crashes, op_fallback="tflite")
        wait()
        assert "from the cache" in reasons(
            load(add, refuses, op_fallback="tflite", fallback="beta")
        )
        assert "from the cache" in reasons(load(four, crashes, op_fallback="tflite"))

    def test_a_crash_of_the_reference_does_not_leave_a_model_uncompared(
        self, load, four, monkeypatch
    ):
        def crash(*arguments):
            raise ie.BackendCrashError("The tflite worker died of SIGBUS.")

        text = "[ALPHA]\nmiscomputes together = ADD NEG\nop fallback = TFLITE"
        with monkeypatch.context() as patch:
            patch.setattr(Reference, "open", crash)
            with pytest.raises(ie.ModelError, match=r"cannot be verified.*SIGBUS"):
                load(four, text)
        assert load(four, text).run(X)[0].tolist() == FOUR

    def test_a_shortage_of_memory_is_not_remembered(self, load, four, tmp_path):
        text = "[ALPHA]\nstarves = MUL\ntrigger = ./busy\nop fallback = TFLITE"
        (tmp_path / "busy").touch()
        with pytest.raises(ie.ModelError, match="more memory than is free"):
            load(four, text)
        (tmp_path / "busy").unlink()
        assert load(four, text).route.shares == {"alpha": 4}

    def test_a_damaged_entry_costs_only_time(self, opened, cache):
        (entry,) = (cache / "plans").iterdir()
        entry.write_text(entry.read_text().replace("tflite", "alpha"))
        assert "MUL" in opened()
