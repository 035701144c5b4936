"""`samples`: real inputs, and known answers for a model that no reference runs."""

import json
import shutil

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.testing import GraphBuilder
from inference_engine.tools.doctor import doctor
from tests.plans.test_packages import chained  # noqa: F401
from tests.support import DIGITS, add_model, cli

pytestmark = pytest.mark.usefixtures("miswired")
X = np.float32([[1, 2, 3, 4]])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "samples").mkdir()
    return tmp_path / "samples"


@pytest.fixture
def tripling(install_plugin, tmp_path, folder):
    """The descriptor of a model in a format without a reference, with a known answer."""
    install_plugin("opaque", module="tests.plans.opaque")
    (tmp_path / "m.times").write_text("3")
    np.savez(folder / "first.npz", x=X, y=3 * X)
    (tmp_path / "m.yaml").write_text("model: m.times\nsamples: samples/")
    return tmp_path / "m.yaml"


@pytest.fixture
def gated(tmp_path):
    """relu(x - 5000), which is zero for every generated input."""
    graph = GraphBuilder()
    less = graph.op("SUB", [graph.input("x", [1, 4]), graph.constant(np.float32([5000]))])
    return graph.save(tmp_path / "gated.tflite", [graph.op("RELU", [less], name="y")])


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.npy", lambda path: np.save(path, 9000 * X[0])),
        ("a.npz", lambda path: np.savez(path, 9000 * X)),
        ("a.raw", lambda path: (9000 * X).tofile(path)),
        ("a.csv", lambda path: path.write_text("a;b;c;d\n9000;8000;7000,5;6000\n")),
    ],
)
def test_samples_show_a_fault_that_generated_inputs_cannot(gated, folder, ini, name, save):
    save(folder / name)
    config = ini("[model gated*]\nbackend = TFLITE\nsamples = samples")
    with pytest.raises(ie.ModelError, match=f"disagrees with tflite on {name}"):
        ie.load(gated, "miswired", fault="zeros", config=config)


def test_a_verdict_follows_the_samples(gated, folder):
    def load(**options):
        with ie.load(gated, "miswired", **options) as session:
            return session.route.verified, "from the cache" in session.route.reasons[-1]

    assert load() == (False, False)
    np.save(folder / "a.npy", 9000 * X)
    assert [load(samples=folder), load(samples=folder)] == [(True, False), (True, True)]
    np.save(folder / "a.npy", X)
    assert load(samples=folder) == (False, False)


def test_a_picture_is_prepared_as_the_descriptor_says():
    with ie.load(DIGITS / "digits.yaml", "miswired", samples=DIGITS / "seven.png") as session:
        assert session.route.verified and "from its samples" in session.route.reasons[-1]


def test_a_known_answer_verifies_what_no_reference_runs(tripling, tmp_path):
    with ie.load(tripling, "opaque", verify="strict") as session:
        assert session.route.verified
        assert session.route.reasons[-1] == "Verified: it gives 1 known answer."
    assert not doctor(None, tripling, backend="opaque", strict=True).failures
    (tmp_path / "m.times").write_text("4")
    with pytest.raises(ie.ModelError, match=r"the known answer on first\.npz.*16\.0 for 12\.0"):
        ie.load(tripling, "opaque", verify="yes")
    assert doctor(None, tripling, backend="opaque").checks[0].status == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["compare", "tune"])
def test_the_tools_use_known_answers(tripling, tmp_path, command):
    key = "routes" if command == "compare" else "entries"
    for factor, code in (("3", 0), ("4", 1)):
        (tmp_path / "m.times").write_text(factor)
        result = cli(command, tripling, "-b", "opaque", "--json")
        report = json.loads(result.stdout)
        assert (result.returncode, report[key][0]["verified"]) == (code, not code)
        assert report["baseline"] == "the known answers in its samples"


def test_try_out_raises_on_a_failed_known_answer_and_is_no_call(tripling, tmp_path):
    with ie.load(tripling, "opaque", verify="no") as session:
        assert (session.try_out(), session.stats.runs) == (None, 0)
    (tmp_path / "m.times").write_text("4")
    session = ie.load(tripling, "opaque", verify="no")
    with session, pytest.raises(ie.ModelError, match=r"known answer of first\.npz"):
        session.try_out()


@pytest.mark.parametrize("fault", ["stale", "zeros"])
def test_one_known_answer_shows_a_route_that_repeats_itself(add, folder, fault):
    np.savez(folder / "a.npz", x=X, y=X + 2)
    session = ie.load(add, "miswired", fault=fault, verify="no", samples=folder)
    with session, pytest.raises(ie.ModelError, match="known answer"):
        session.try_out()


def test_a_package_is_held_to_its_known_answers(chained, tmp_path, folder):  # noqa: F811
    add_model(tmp_path / "a.tflite"), add_model(tmp_path / "b.tflite")
    package = chained("a.tflite", "b.tflite")
    np.savez(folder / "a.npz", x0=X, y0=X + 4)
    with ie.load(package, "tflite", verify="yes", samples=folder) as session:
        assert session.route.verified and "known answers" in session.route.reasons[-1]
    np.savez(folder / "a.npz", x0=X, y0=X + 2)
    with pytest.raises(ie.ModelError, match="known answer"):
        ie.load(package, "tflite", verify="yes", samples=folder)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (None, "holds none"),
        ({"x": np.zeros(5, "f")}, r"needs float32\[1,4\]"),
        ({"x": X, "y": np.zeros(5, "f")}, r"a\.npz.*\"y\" needs float32\[1,4\]"),
    ],
)
def test_samples_that_do_not_fit_are_an_error_that_no_fallback_hides(add, folder, arrays, words):
    if arrays:
        np.savez(folder / "a.npz", **arrays)
    with pytest.raises(ie.ConfigError, match=f"samples of add.tflite cannot be used.*{words}"):
        ie.load(add, "miswired", samples=folder, fallback="tflite")


def test_a_command_does_not_write_over_a_sample(add, folder, ini):
    np.save(folder / "a.npy", X)
    (folder.parent / "link.json").symlink_to(folder / "a.npy")
    config = ini("[model add.tflite]\nsamples = samples")
    result = cli("bench", add, "-c", config, "--trace", folder.parent / "link.json")
    assert (result.returncode, "overwrite" in result.stderr) == (2, True)


def test_a_model_with_samples_is_verified_by_default(tripling):
    with ie.load(tripling, "opaque") as session:
        assert session.route.verified


def test_run_does_not_write_over_a_descriptors_sample(tripling, folder):
    result = cli("run", tripling, "-b", "opaque", "-o", folder / "first.npz")
    assert (result.returncode, "overwrite" in result.stderr) == (2, True)


@pytest.mark.slow
def test_predict_and_a_folder_run_verify_on_the_descriptors_samples(tmp_path):
    home = shutil.copytree(DIGITS, tmp_path / "digits")
    with open(home / "digits.yaml", "a") as file:
        file.write("\nsamples: seven.png\n")
    (home / "set").mkdir()
    shutil.copy(home / "seven.png", home / "set")
    for call in (["predict", "seven.png"], ["run", "set", "-o", "rows.jsonl"]):
        flags = "-b", "miswired", "-s", "fault=zeros"
        result = cli(call[0], "digits.yaml", *call[1:], *flags, cwd=home)
        assert "disagrees with tflite on seven.png" in result.stderr
