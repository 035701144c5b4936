import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inference_engine._util.text import decode
from inference_engine.config import syntax
from inference_engine.config import tizen_lint as iniparser
from inference_engine.errors import ConfigError
from tests.doubles.iniparser import real_reading
from tests.support import ROOT, shared


def lint(data):
    try:
        statements = syntax.parse(decode(data, "replace"), "board.ini")
    except ConfigError:
        statements = None
    return iniparser.lint(data, statements)


def modelled(data):
    reading = iniparser.read(data)
    return None if reading.rejections else {k: e.value for k, e in reading.entries.items()}


def cases():
    for case in json.loads(shared("cases/ini.json").read_text()):
        yield case, case["text"].encode() if "text" in case else base64.b64decode(case["base64"])


def test_every_recorded_tizen_outcome_is_reproduced():
    for case, data in cases():
        reading = iniparser.read(data)
        framework = "mlapi" if reading.value("tflite", "api framework") else "internal"
        assert ("rejects the file" if reading.rejections else framework) == case["tizen"], case


def test_a_recorded_case_has_a_finding_exactly_where_tizen_departs_from_us():
    for case, data in cases():
        findings = lint(data)
        assert any(f.fatal for f in findings) == (case["tizen"] == "rejects the file"), case
        if "framework" in case["expect"]:
            assert bool(findings) == (case["tizen"] != case["expect"]["framework"]), case


def test_the_real_library_reads_the_recorded_cases_as_the_model_does():
    for case, data in cases():
        assert modelled(data) == real_reading(data), case


_PIECES = [*(bytes([c]) for c in b"[]=:;#\"'\\ \t\r\n\n\nAb\xe9\0"), b"[S]\n", b"k = v\n", b"\nk="]


@settings(max_examples=3000)
@given(st.lists(st.sampled_from(_PIECES), max_size=14).map(b"".join))
def test_the_real_library_reads_any_text_as_the_model_does(data):
    assert modelled(data) == real_reading(data)


@pytest.mark.parametrize("end", [b"", b"\n", b"\r\n", b"\\\nmore\n"])
@pytest.mark.parametrize("length", range(1015, 1026))
def test_the_longest_line_is_the_real_librarys(length, end):
    data = b"k=".ljust(length, b"v") + end
    assert modelled(data) == real_reading(data)


@pytest.mark.parametrize(
    ("text", "line", "fatal", "words"),
    [
        ("[TFLITE]\nAPI framework = mlapi\n", 2, False, "exactly. Write MLAPI"),
        ("[NPU backend]\n\ntype = triv2\n", 3, False, "TRIV2 here, but no NPU there"),
        ("[NPU_backend]\ntype = TRIV2\n", 2, False, "header's spelling"),
        ("[ARMNN]\nAPI_framework = MLAPI\n", 2, False, 'only as "API framework"'),
        ("[OPENCV]\nAPI framework = MLAPI\n", 2, False, "never serves OPENCV"),
        ("[TFLITE]\n; C:\\\nAPI framework = MLAPI\n", 3, False, "backslash"),
        ("[TFLITE]\n[ONE] ; a=b\nAPI framework = MLAPI\n", 3, False, "Internal here, but MLAPI"),
        ("[TFLITE]\nAPI framework=MLAPI\napi_framework=Internal\n", 3, False, "but MLAPI there"),
        ("\n[TFLITE] ; cpu\nAPI framework = MLAPI\n", 2, True, "alone on its line"),
        ("\ufeff[TFLITE]\nAPI framework = MLAPI\n", 1, True, "byte-order mark"),
        ("[TFLITE]\nAPI framework: MLAPI\n", 2, True, "key = value"),
    ],
)
def test_a_finding_gives_the_line_and_the_cure(text, line, fatal, words):
    (finding,) = lint(text.encode())
    assert (finding.line, finding.fatal) == (line, fatal)
    assert words in finding.message


def test_a_rejected_line_does_not_hide_a_later_difference():
    findings = lint(b"[TFLITE] ; cpu\nAPI framework = mlapi\n")
    assert [(f.line, f.fatal) for f in findings] == [(1, True), (2, False)]


@pytest.mark.parametrize("path", sorted((ROOT / "etc").glob("*.ini")), ids=lambda path: path.name)
def test_the_shipped_files_mean_the_same_to_tizen(path):
    assert lint(path.read_bytes()) == []
