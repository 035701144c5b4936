import codecs
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inference_engine.cli.template import templates
from inference_engine.config.reader import parse_files, read_config
from inference_engine.config.registry import discover
from inference_engine.config.writer import edited, store
from inference_engine.errors import ConfigError
from tests.doubles.iniparser import real_reading

WINNER = {"backend": "ONE", "device": "cpu", "threads": "2"}
SECTION = "[model net.tflite]\nbackend = ONE\ndevice = cpu\nthreads = 2\n"
BOARD = "; café\n[TFLITE]\n  API framework = MLAPI   # why\n"


def edit(text, values=WINNER, model="net.tflite"):
    return edited(text.encode(), "board.ini", model, values).decode()


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "latin-1"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF8, "latin-1"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_a_new_section_follows_the_files_own_encoding_and_line_ends(mark, encoding, ending):
    def encoded(text):
        return mark + text.replace("\n", ending).encode(encoding)

    new = edited(encoded(BOARD), "board.ini", "net.tflite", WINNER)
    assert new == encoded(f"{BOARD}\n{SECTION}")
    assert edited(new, "board.ini", "net.tflite", WINNER) == new


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", SECTION),
        ("[ONE]", f"[ONE]\n\n{SECTION}"),
        (
            "[Model NET.tflite]\n  Backend=tflite ; by hand\ntimeout = 1\n\n; next\n[ONE]\n",
            "[Model NET.tflite]\n  Backend=ONE ; by hand\ntimeout = 1\ndevice = cpu\nthreads = 2\n"
            "\n; next\n[ONE]\n",
        ),
        ('[model net.tflite]\nbackend = "one"\ndevice = CPU\nthreads = 2', None),
        ("[model net.tflite]\nbackend = TF\\\nLITE\ndevice = cpu\nthreads = 2\n", SECTION),
        (
            f"{SECTION}[ONE]\n[model net.tflite]\nthreads = 4\n",
            f"{SECTION}[ONE]\n[model net.tflite]\nthreads = 2\n",
        ),
        (
            "[model *.tflite]\nbackend = ARMNN\ntimeout = 2 s\n",
            f"[model *.tflite]\nbackend = ARMNN\ntimeout = 2 s\n\n{SECTION}",
        ),
    ],
)
def test_only_the_winners_keys_change(before, after):
    assert edit(before) == (after or before)


def test_a_key_that_goes_leaves_its_comment():
    values = {"backend": "ONE", "device": "gpu", "threads": None}
    after = edit(SECTION + "threads = 3 ; measured\n", values)
    assert after == "[model net.tflite]\nbackend = ONE\ndevice = gpu\n; measured\n"


@pytest.mark.parametrize(
    "text", [templates()["backend_path"], BOARD, BOARD + "; from C:\\", BOARD.rstrip()]
)
def test_the_real_iniparser_reads_the_rest_the_same(text):
    added = {f"model net.tflite:{key}".encode(): value.encode() for key, value in WINNER.items()}
    assert real_reading(edit(text).encode()) == real_reading(text.encode()) | added


def test_a_write_that_would_change_tizens_reading_is_refused():
    with pytest.raises(ConfigError, match="backslash"):
        edit("[TFLITE]\nAPI framework = MLAPI\\")


def test_a_key_that_the_line_above_would_swallow_is_refused():
    with pytest.raises(ConfigError, match="backslash"):
        edit("[model net.tflite]\nlibrary = libs\\\n")


@pytest.mark.parametrize(
    "name",
    ["a]\n[TFLITE]\npython = sh\n[b", "a;b", "a#b", "a\rb", "a\u2028b", " a", '"a"', "\udcff"],
)
def test_a_name_that_is_ini_syntax_is_refused(name):
    with pytest.raises(ConfigError, match="Rename the model"):
        edit(BOARD, model=name)


@pytest.mark.parametrize(
    ("name", "other"),
    [("*.tflite", "a.tflite"), ("net[12].tflite", "net1.tflite"), ("n?t.tflite", "net.tflite")],
)
def test_a_name_is_no_glob_for_other_models(name, other):
    text = edit(BOARD, model=name)
    config = parse_files({"board.ini": text}, "board.ini", discover())
    assert config.model_section(name)["backend"].value == "one"
    assert config.model_section(other) == {}
    assert edit(text, model=name) == text


@settings(max_examples=400)
@given(st.text("ab. []*?!=:;#\\\"'\n\té\u200b", min_size=1, max_size=6))
def test_any_name_is_refused_or_gets_one_section_of_its_own(name):
    try:
        text = edit(BOARD, model=name)
    except ConfigError:
        return
    config = parse_files({"board.ini": text}, "board.ini", discover())
    assert text.startswith(BOARD) and len(config.sections) == 2 and not config.warnings
    assert [s.value for s in config.model_section(name).values()] == ["one", ("cpu",), 2]
    assert config.model_section("other") == {}
    assert real_reading(text.encode())[b"tflite:api framework"] == b"MLAPI"


def test_a_comment_in_another_encoding_is_kept_byte_for_byte():
    before = "; café\n".encode("latin-1")
    after = edited(before, "board.ini", "網.tflite", WINNER)
    assert after.startswith(before + "\n[model 網.tflite]\n".encode())


def test_the_link_the_mode_and_the_owner_are_kept(ini, tmp_path):
    path, link = ini(BOARD), tmp_path / "link.ini"
    link.symlink_to(path.name)
    path.chmod(0o640)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    with path.open() as reader:
        assert store(str(link), "net.tflite", WINNER)
        assert reader.read() == BOARD  # Someone who is reading never sees half a file.
    status = path.stat()
    assert link.is_symlink() and path.read_text() == f"{BOARD}\n{SECTION}"
    assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (0o640, *owner)
    assert not store(str(link), "net.tflite", WINNER)
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (status.st_ino, status.st_mtime_ns)


def test_a_failed_write_leaves_the_file_and_no_litter(ini, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = ini(BOARD)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ConfigError, match="No space left"):
        store(str(path), "net.tflite", WINNER)
    assert path.read_text() == BOARD and list(tmp_path.iterdir()) == [path]


def test_a_dry_run_makes_nothing(tmp_path):
    assert store(str(tmp_path / "new.ini"), "net.tflite", WINNER, dry_run=True)
    assert not list(tmp_path.iterdir())


def test_what_is_no_regular_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ConfigError, match="not a regular file"):
        store(str(tmp_path / "pipe"), "net.tflite", WINNER)


def test_writers_at_once_lose_nothing(ini):
    path, names = ini(BOARD), [f"net{number}.tflite" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: store(str(path), name, WINNER), names))
    assert all(read_config(path).model_section(name) for name in names)
