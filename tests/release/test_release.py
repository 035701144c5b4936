"""What was written against release 0.1.0, or stored by it, keeps working.

The files in v1/ were made by that release, and are never regenerated.
"""

import hashlib
import json
import re

import numpy as np
import pytest

import inference_engine as ie
from tests.release import surface
from tests.support import DIGITS, ROOT

V1 = ROOT / "tests" / "release" / "v1"
RELEASED = json.loads((V1 / "surface.json").read_text())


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
    assert {name: fault for name, fault in faults.items() if fault} == {}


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


def test_a_profile_keeps_its_keys(tmp_path):
    profiler = ie.Profiler()
    with ie.load(V1 / "double.yaml", profiler=profiler) as session:
        session.run(np.zeros((1, 1, 1, 3), np.float32))
    profiler.save(tmp_path / "profile.json")
    then, now = (json.loads((home / "profile.json").read_text()) for home in (V1, tmp_path))
    assert surface.keys(then) - surface.keys(now) == set()
