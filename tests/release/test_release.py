"""What follows the latest release's docs, or was stored by any release, keeps working.

The files in v1/ were made by 0.1.0 and those in v2/ by 0.2.0. They are never regenerated.
"""

import hashlib
import json
import re

import numpy as np
import pytest
from PIL import Image

import inference_engine as ie
from tests.models.test_metadata import colour_model
from tests.release import surface
from tests.support import DIGITS, ROOT, cli

V1 = ROOT / "tests" / "release" / "v1"
V2 = V1.with_name("v2")
RELEASED = json.loads(V1.with_name("surface.json").read_text())
#: What CHANGELOG.md gives an upgrade step for.
CHANGED = {
    "Session.preprocess": "metadata has another default",
    "Pool.preprocess": "metadata has another default",
    "Model.as_files": "copy has another default",
}


def breaks(old, new):
    """Why a call that fitted the parameters `old` may not fit `new`, or None."""
    positional = [row for row in old if row[1].startswith("POSITIONAL")]
    if [row[0] for row in new[: len(positional)]] != [row[0] for row in positional]:
        return "its positional parameters moved"
    now = {name: (kind, default) for name, kind, default in new}
    for name, kind, default in old:
        if name not in now or now[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            return f"{name} is gone"
        if default not in (None, now.pop(name)[1]):
            return f"{name} has another default"
    required = [n for n, (kind, default) in now.items() if not default and "VAR" not in kind]
    return f"{required[0]} is new and required" if required else None


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, c=2: 0, False),
        (lambda b, a=1: 0, True),
        (lambda a, b=2: 0, True),
        (lambda a: 0, True),
        (lambda a, b=1, *, c: 0, True),
    ],
)
def test_the_comparison_of_signatures_tells_a_break(new, broken):
    old = surface.parameters(lambda a, b=1: 0)
    assert bool(breaks(old, surface.parameters(new))) == broken


@pytest.mark.parametrize("module", surface.MODULES)
def test_names_and_signatures_stay(module):
    released, present = RELEASED["names"][module], surface.names(module)
    assert released.keys() - present.keys() == set()
    faults = {name: breaks(old, present[name]) for name, old in released.items() if old}
    assert {name: fault for name, fault in faults.items() if fault}.items() <= CHANGED.items()


@pytest.mark.parametrize("command", surface.COMMANDS)
def test_commands_keep_their_flags_and_json_keys(command):
    assert set(RELEASED["flags"][command]) - set(surface.flags(command)) == set()
    assert set(RELEASED["json"][command]) - set(surface.report_keys(command)) == set()


def test_entry_points_stay():
    assert set(RELEASED["entry points"]) <= set(surface.entry_points())


def test_a_tuned_ini_routes_as_it_did():
    config = ie.read_config(V1 / "tuned.ini")
    route = ie.route(model=DIGITS / "digits.tflite", config=config)
    assert config.warnings == ()
    assert (route.runtime, route.device, route.isolation) == ("tflite", "cpu", "process")
    assert (route.options["threads"], route.options["timeout"]) == (1, 2.5)


def test_a_descriptor_opens_whole():
    with ie.load(V1 / "double.yaml") as session:
        (y,) = session.run(session.preprocess(np.full((2, 2, 3), [10, 20, 30], np.uint8)))
        assert session.labels == ("no", "on", "010")
    assert y.tolist() == [[[[10, 5, 0]]]]


def test_a_half_finished_results_file_is_resumed(tmp_path):
    folder, rows = tmp_path.resolve() / "samples", tmp_path / "rows.jsonl"
    folder.mkdir()
    for n in range(4):
        np.save(folder / f"{n}.npy", np.float32([[[[n, 1.5, 0]]]]))
    # The middle of a row's stamp is a digest of its folder's path, which is another at each run.
    here = hashlib.sha256(ascii(str(folder)).encode()).hexdigest()[:8]
    stored = re.sub(r"-[0-9a-f]{8}-", f"-{here}-", (V1 / "half-finished.jsonl").read_text())
    rows.write_text(stored)
    tally = ie.run_folder(V1 / "double.yaml", folder, rows, "tflite", top=1, fallback="none")
    after = rows.read_text().splitlines()
    assert tuple(tally) == (4, 2, 2, 0)
    assert after[:2] == stored.splitlines()[:2]
    assert [json.loads(row)["top"][0]["label"] for row in after] == ["on", "on", "no", "no"]


@pytest.mark.parametrize("release", [V1, V2])
def test_a_profile_keeps_its_keys(tmp_path, release):
    profiler = ie.Profiler()
    with ie.load(V1 / "double.yaml", profiler=profiler) as session:
        session.run(np.zeros((1, 1, 1, 3), np.float32))
    profiler.save(tmp_path / "profile.json")
    then, now = (json.loads((home / "profile.json").read_text()) for home in (release, tmp_path))
    assert surface.keys(then) - surface.keys(now) == set()


def test_an_ini_with_policy_routes_as_it_did():
    config = ie.read_config(V2 / "board.ini")
    route = ie.route(model=V2 / "colours.tflite", config=config, timeout=9)
    assert config.warnings == ()
    assert ie.route("one", config=config).runtime == route.runtime == "tflite"
    keys = ("threads", "timeout", "verify", "spot_check", "retry_after", "memory_limit")
    assert [route.options[key] for key in keys] == [1, 2, "yes", 1000, 60, 2 << 30]


@pytest.mark.parametrize(
    ("rows", "call", "needed", "last"),
    [
        ("run", ["run", "colours.yaml"], [], '"top": [{"index": 0, "label": "red"'),
        ("predict", ["predict", "colours.yaml"], ["--resample", "linear"], '["red", "green"]'),
        ("raw-pixels", ["run", "colours.tflite"], ["--std", "1"], "[[200.0, 40.0, 40.0]]"),
    ],
)
def test_an_old_results_file_resumes_with_the_settings_that_it_had(
    tmp_path, rows, call, needed, last
):
    folder, output = tmp_path.resolve() / "photos", tmp_path / "rows.csv"
    folder.mkdir()
    for n in range(4):
        Image.new("RGB", (6, 4), tuple(np.roll([200, 40, 40], n))).save(folder / f"{n}.png")
    Image.new("RGB", (6, 4)).save(folder / "0.png")  # Its row has no stamp that could show this.
    here = hashlib.sha256(ascii(str(folder)).encode()).hexdigest()[:8]
    stored = re.sub(r"-[0-9a-f]{8}-", f"-{here}-", (V2 / f"{rows}.jsonl").read_text())
    output.write_text(stored)

    if needed:
        refused = cli(*call, folder, "-o", output, cwd=V2)
        assert (refused.returncode, output.read_text()) == (1, stored)
        assert " ".join(needed) in refused.stderr.replace("`std: 1`", "--std 1")
    for earlier in (2, 4):
        assert (
            f"({earlier} from before)" in cli(*call, folder, "-o", output, *needed, cwd=V2).stderr
        )
    assert output.read_text().startswith(stored) and last in output.read_text().splitlines()[3]


def test_a_file_begun_without_the_metadata_says_which_settings_continue_it(tmp_path):
    model, folder = tmp_path / "m.tflite", tmp_path.resolve() / "photos"
    model.write_bytes(colour_model())
    folder.mkdir()
    for name in "ab":
        Image.new("RGB", (1, 1), (250, 100, 0)).save(folder / f"{name}.png")
    ie.run_folder(model, folder, output := tmp_path / "rows.jsonl")
    model_and_folder = json.loads(output.read_text().splitlines()[0])["job"][:18]
    as_typed = [["auto", "none"], [], [None, "rgb", None, None], None, ()]  # As 0.1.0 stamped them.
    job = model_and_folder + hashlib.sha256(ascii(as_typed).encode()).hexdigest()[:8]
    output.write_text(json.dumps({"job": job, "file": "a.png", "outputs": []}) + "\n")

    with pytest.raises(ie.InferenceEngineError, match="run with --mean 0 and --std 1"):
        ie.run_folder(model, folder, output)
    assert (
        ie.run_folder(model, folder, output, preprocess=ie.Preprocess(mean=0, std=1)).resumed == 1
    )
    assert "[[250.0, 100.0, 0.0]]" in output.read_text()
