import base64
import dataclasses
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import inference_engine as ie
from inference_engine.config import reader
from inference_engine.config.registry import discover
from tests.support import ROOT, shared

PLAIN = "[TFLITE]\nAPI framework = MLAPI\nthreads = 3\n"


def written(tmp_path, data):
    path = tmp_path / "board.ini"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def test_every_published_case_holds(tmp_path):
    cases = json.loads(shared("cases/ini.json").read_text())
    outcomes = {}
    for case in cases:
        path = written(tmp_path, case.get("text") or base64.b64decode(case["base64"]))
        try:
            outcomes[case["name"]] = {"framework": ie.route("tflite", config=path).framework}
        except ie.ConfigError as error:
            line = re.match(rf"{re.escape(str(path))}:(\d+): ", str(error))[1]
            outcomes[case["name"]] = {"error_on_line": int(line)}
    assert cases
    assert outcomes == {case["name"]: case["expect"] for case in cases}


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.lower(),
        PLAIN.upper(),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(" = ", ":"),
        PLAIN.replace(" = ", "\t=\t").replace("\n", "\n    "),
        PLAIN.replace(" ", "\xa0"),
        PLAIN.replace("\n", " ; see [ONE], C:\\models\\\n"),
        PLAIN.replace("\n", "# why\n"),
        PLAIN.replace("MLAPI", "'MLAPI' # it's safer"),
        PLAIN.replace("MLAPI", "\u201cMLAPI\u201d"),
        PLAIN.replace("MLAPI", "ML\\\n   API"),
        PLAIN.replace("API f", "api_f"),
        PLAIN.replace("API f", "API-f"),
        PLAIN.replace("[TFLITE]", "[ TFLite ]"),
        PLAIN.replace("threads", "[ONE]\n[tflite]\nthreads"),
        PLAIN.rstrip() + "\\",
        PLAIN + "\x1a",
        ("# caf\xe9 \x85 oops\n" + PLAIN).encode("latin-1"),
        b"\xef\xbb\xbf# caf\xe9\n" + PLAIN.encode(),
        *(PLAIN.encode(codec) for codec in ("utf-8-sig", "utf-16")),
    ],
)
def test_files_are_read_as_people_type_them(tmp_path, data):
    config = ie.read_config(written(tmp_path, data))
    assert {key: setting.value for key, setting in config.section("tflite").items()} == {
        "api_framework": "mlapi",
        "threads": 3,
    }
    assert config.warnings == ()


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("timeout = 500 ms", "timeout", 0.5),
        ("timeout = 2", "timeout", 2),
        ("timeout = .25s", "timeout", 0.25),
        ("timeout = 2 Minutes", "timeout", 120),
        ("timeout = None", "timeout", None),
        ("load_timeout = 1e3", "load_timeout", 1000),
        ("verify = On", "verify", "yes"),
        ("isolation = PROCESS", "isolation", "process"),
        ("fallback = ONE / GPU, \\\n  'ArmNN',", "fallback", ("one/gpu", "armnn")),
        ("fallback = tflite/custom", "fallback", ("tflite/npu",)),
        (
            "op backends = conv_2d:ONE, 12 : ARMNN",
            "op_backends",
            (("CONV_2D", "one"), ("12", "armnn")),
        ),
        ('delegate = "/opt/a;b#c.so" ; why', "delegate", "/opt/a;b#c.so"),
        ("delegate = libfoo.so", "delegate", "libfoo.so"),
        ("delegate options = a:1, b=x:y", "delegate_options", {"a": "1", "b": "x:y"}),
    ],
)
def test_values(ini, line, key, value):
    assert ie.read_config(ini(f"[TFLITE]\n{line}")).section("tflite")[key].value == value


def test_a_relative_path_is_taken_from_the_file_and_not_the_working_directory(ini, tmp_path):
    config = ie.read_config(ini("[TFLITE]\ndelegate = lib/x.so"))
    assert config.section("tflite")["delegate"].value == str(tmp_path / "lib/x.so")


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (
            "\n\n[TFLITE]\nAPI framework = MLAIP",
            4,
            '"MLAIP" is not a framework. Did you mean MLAPI?',
        ),
        ("[NPU backend]\ntype = TRIV", 2, "Did you mean TRIV2?"),
        ("[ONE]\nthreads = 0", 2, "from 1 to 1024"),
        ("[ONE]\nthreads = 2.5", 2, "whole number"),
        ("[ONE]\ntimeout = 0", 2, "or as none"),
        ("[ONE]\ntimeout = 1,5", 2, "500 ms"),
        ("[ONE]\ntimeout = 1e999", 2, "500 ms"),
        ("[ONE]\nisolation = proces", 2, "Did you mean process?"),
        ("[ONE]\nfallback = A\\\nRMN", 2, "Did you mean ARMNN?"),
        ("[ONE]\nfallback = ARMNN/gpuu", 2, "Did you mean gpu?"),
        ("[ONE]\nop backends = CONV_2D", 2, "CONV_2D:ONE"),
        ("[ONE]\nverify =", 2, "has no value"),
        ("[model a.tflite]\nbackend = tfite", 2, "Did you mean TFLITE?"),
        ("[ONE]\n; fine\noops", 3, 'nor a "key = value" line'),
        ("[ONE]\n// threads = 2", 2, "A comment starts with ; or #"),
        ("[ONE]\n= 2", 2, "key = value"),
        ("[ONE\nthreads = 2", 1, "not a section header"),
        ("[]", 1, "not a section header"),
        ("[ONE] threads = 2", 1, "not a section header"),
        ("abc\0\0def", 1, "binary"),
        ("[inference mlapi npu backend]\ndefault tensor filter type = 7", 1, "[NPU backend]"),
    ],
)
def test_an_error_gives_the_file_the_line_and_the_way_out(tmp_path, text, line, words):
    path = written(tmp_path, text)
    with pytest.raises(ie.ConfigError) as caught:
        ie.read_config(path)
    assert str(caught.value).startswith(f"{path}:{line}: ")
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("[TFLTE]\nthreads = banana", 1, "Did you mean [TFLITE]?"),
        ("[TFLITE]\nAPI framwork = MLAPI", 2, "Did you mean API framework?"),
        ("[TFLITE]\nthreads = banana\n[tflite]\nthreads = 2", 4, "also set on line 2"),
        ("[ONE]\nAPI framework = Internal", 2, "always served through MLAPI"),
        ("threads = 2", 1, "before any [section]"),
        ("[TFLITE]\nfloat io = yes", 2, "only the app"),
    ],
)
def test_what_is_ignored_is_logged(tmp_path, caplog, text, line, words):
    path = written(tmp_path, text)
    (warning,) = ie.read_config(path).warnings
    assert warning.startswith(f"{path}:{line}: ")
    assert words in warning
    assert warning in caplog.messages


def test_the_argument_wins_over_the_variable_which_wins_over_the_system(ini, monkeypatch, tmp_path):
    system, variable, argument = (str(ini("")) for _ in range(3))
    monkeypatch.setattr(reader, "SYSTEM_PATH", system)
    monkeypatch.setenv("INFERENCE_ENGINE_CONFIG", variable)
    assert ie.read_config(argument).path == argument
    assert ie.read_config().path == variable
    monkeypatch.delenv("INFERENCE_ENGINE_CONFIG")
    assert ie.read_config().path == system
    monkeypatch.setattr(reader, "SYSTEM_PATH", str(tmp_path / "absent.ini"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "backend_path.ini").write_text(PLAIN)
    assert ie.read_config() == ie.Config()


def test_a_named_file_must_exist(tmp_path, monkeypatch):
    with pytest.raises(ie.ConfigError, match=r"absent\.ini cannot be read: No such file"):
        ie.read_config(tmp_path / "absent.ini")
    with pytest.raises(ie.ConfigError, match="Is a directory"):
        ie.read_config(tmp_path)
    monkeypatch.setenv("INFERENCE_ENGINE_CONFIG", "absent.ini")
    with pytest.raises(ie.ConfigError, match=r"named by \$INFERENCE_ENGINE_CONFIG"):
        ie.route("tflite")


def test_a_file_over_one_mebibyte_is_refused_without_reading_it_all(tmp_path):
    assert ie.read_config(written(tmp_path, b"#" * 2**20)).sections == {}
    for path in (written(tmp_path, b"#" * (2**20 + 1)), "/dev/zero"):
        with pytest.raises(ie.ConfigError, match="over 1 MiB"):
            ie.read_config(path)


def test_an_edit_takes_effect_at_the_next_request_but_never_changes_a_config(ini):
    path = ini(PLAIN)
    config = ie.read_config(path)
    path.write_text("")
    assert ie.route("tflite", config=path).framework == "internal"
    assert ie.route("tflite", config=config).framework == "mlapi"
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.path = None
    with pytest.raises(TypeError):
        config.sections["tflite"]["threads"] = None


@pytest.mark.parametrize("path", sorted((ROOT / "etc").glob("*.ini")), ids=lambda path: path.name)
def test_the_shipped_files_are_clean(path):
    assert ie.read_config(path).warnings == ()


def test_every_commented_setting_of_the_template_is_valid(tmp_path):
    text = re.sub(r"(?m)^;(?=\S)", "", (ROOT / "etc/backend_path.ini").read_text())
    config = ie.read_config(written(tmp_path, text))
    assert config.warnings == ()
    assert config.section("tflite")["timeout"].value == 0.5


PIECES = [
    *"[]=:;#\\\"' \n\r\t\x0c\x85,/",
    "TFLITE",
    "threads",
    "fallback",
    "model x",
    "2",
    "[ONE]\n",
]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_text_is_read_or_refused_with_a_line(text):
    try:
        config = reader.parse_files({"x.ini": text}, "x.ini", discover())
    except ie.ConfigError as error:
        messages = [str(error)]
    else:
        messages = config.warnings
    for message in messages:
        assert (
            1 <= int(re.match(r"x\.ini:(\d+): ", message)[1]) <= len(re.split("\r\n|\r|\n", text))
        )


def test_a_comment_may_be_in_any_encoding_but_a_value_must_decode(tmp_path):
    path = tmp_path / "board.ini"
    path.write_bytes("; café\n[TFLITE]\nthreads = 2  ; größer\n".encode("latin-1"))
    assert ie.route("tflite", config=path).options["threads"] == 2
    for text in ("[TFLITE]\ndelegate = /opt/café.so", "\n[model café.tflite]"):
        path.write_bytes(text.encode("latin-1"))
        with pytest.raises(ie.ConfigError, match=":2: this line is not UTF-8"):
            ie.read_config(path)
