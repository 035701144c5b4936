"""compare, doctor and tune, as a user runs them."""

import json
import os
import re

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.config.reader import SYSTEM_PATH
from tests.support import cli


@pytest.fixture(autouse=True)
def _mimic(install_plugin):
    install_plugin("mimic", module="tests.doubles.mimic_plugin")


@pytest.fixture
def no_ini(monkeypatch):
    if os.path.lexists(SYSTEM_PATH):
        pytest.skip("this machine has a system INI")
    monkeypatch.delenv("INFERENCE_ENGINE_CONFIG")


def test_compare_shows_a_crash_as_a_row_and_passes(add, ini):
    result = cli("compare", add, "-d", "cpu", "-c", ini("[MIMIC]\nfault = crash"))
    assert result.returncode == 0, result.stderr
    assert re.search(
        r"^tflite/cpu +LiteRT \S+ +agrees +0 +[\d.,]+ ms +[\d.]+ ms$", result.stdout, re.M
    )
    assert re.search(r"^mimic/cpu .* crashed", result.stdout, re.M) and "SIGABRT" in result.stdout


def test_compare_exits_1_on_a_disagreement(add, ini):
    result = cli("compare", add, "-b", "mimic", "-c", ini("[MIMIC]\nfault = wrong"), "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"]) == (1, False)
    assert [(row["backend"], row["status"]) for row in report["routes"]] == [("mimic", "disagrees")]


def test_compare_on_a_folder_shows_top1_and_locates(add, ini, tmp_path):
    (tmp_path / "set").mkdir()
    for peak in (5, 6, 7, 200):
        np.save(tmp_path / "set" / f"{peak}.npy", np.float32([1, 2, 3, peak]))
    config = ini("[MIMIC]\nfault = reversed")
    result = cli("compare", add, tmp_path / "set", "-b", "mimic", "-c", config, "--locate")
    assert result.returncode == 1
    for words in ("disagrees on 1 of 4", "75.0% (3/4)", "On 200.npy", "operator 0 (ADD)"):
        assert words in result.stdout


@pytest.mark.parametrize("call", [("compare", "m", "--timeout", "0"), ("tune", "m", "--budget=x")])
def test_a_bad_time_is_a_wrong_call(call):
    result = cli(*call)
    assert result.returncode == 2 and "is not a time" in result.stderr


def test_doctor_says_where_to_install_an_ini(no_ini):
    result = cli("doctor", "-b", "mimic")
    assert result.returncode == 0
    assert f"--template | sudo tee {SYSTEM_PATH}" in result.stdout and "mimic 1.0" in result.stdout
    assert "sudo mkdir -p /etc/inference\n" in result.stdout


def test_a_narrowed_doctor_does_not_vouch_for_the_whole_ini(ini):
    result = cli("doctor", "-b", "mimic", "-c", ini("[NPU backend]\ntype = TRIV2"))
    assert result.returncode == 0
    assert result.stdout.endswith("routes work, and only those asked for were tried.\n")


def test_doctor_shows_warnings_tizens_reading_and_the_fix(ini):
    config = ini("[MIMIC] ; ours\nfault = crash\nthreds = 2")
    result = cli("doctor", "-b", "mimic", "-c", config)
    assert (result.returncode, result.stderr) == (1, "")
    for words in (f"Configuration: {config}", "Did you mean threads?", "pip install mimic"):
        assert words in result.stdout
    assert f"{config}:1: Tizen rejects the whole file" in result.stdout


def test_doctor_reports_a_missing_ini_as_json(tmp_path):
    result = cli("doctor", "-c", tmp_path / "gone.ini", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"], report["checks"]) == (1, False, [])
    assert "gone.ini cannot be read" in report["config_error"]


def test_auto_gets_what_tune_wrote_and_a_second_run_changes_nothing(ini, tmp_path):
    model, text = tmp_path / "net.blob", "[MIMIC]\ncosts = 6 ; slow\n[RIVAL]\ncosts = 3\n"
    model.write_text("weights")
    config = ini(text)
    first = cli("tune", model, "-c", config, "--write")
    assert first.returncode == 0, first.stderr
    assert re.search(r"^rival/cpu, 1 thread +3.00 ms +[█#]{15} winner$", first.stdout, re.M)
    written = f"{text}\n[model net.blob]\nbackend = RIVAL\ndevice = cpu\nthreads = 1\n"
    assert config.read_text() == written
    route = ie.route("auto", model=model, config=config)
    assert (route.runtime, route.options["threads"]) == ("rival", 1)
    second = json.loads(cli("tune", model, "-c", config, "--write", "--json").stdout)
    assert (second["changed"], config.read_text()) == (False, written)


def test_tune_makes_the_ini_that_config_names(add, tmp_path):
    config = tmp_path / "new.ini"
    result = cli("tune", add, "-b", "tflite", "-d", "cpu", "-c", config, "--write")
    assert result.returncode == 0, result.stderr
    with ie.load(add, config=config) as session:
        assert any("new.ini:2" in reason for reason in session.route.reasons)


def test_tune_with_no_ini_says_where_one_goes(add, no_ini):
    result = cli("tune", add, "--write")
    assert (result.returncode, result.stdout) == (1, "") and SYSTEM_PATH in result.stderr


def test_tune_writes_nothing_without_a_winner(add, ini):
    config = ini("[MIMIC]\nfault = wrong\n")
    result = cli("tune", add, "-b", "mimic", "-c", config, "--write")
    assert (result.returncode, config.read_text()) == (1, "[MIMIC]\nfault = wrong\n")
