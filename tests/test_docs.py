"""The examples in the README and the docs are run, and their links are followed."""

import importlib
import re
import shlex
import subprocess
import sys
import tomllib
import wave
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image

import inference_engine as ie
from inference_engine._util.text import normal_key
from inference_engine.config import options, service
from inference_engine.config.registry import discover
from inference_engine.models.schema import Editor
from inference_engine.runner import Model
from inference_engine.testing import GraphBuilder
from tests.doubles.iniparser import real_reading
from tests.support import DIGITS, ROOT, add_model, python, require

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.relative_to(ROOT)}-{number}")
        for page in PAGES
        for number, block in enumerate(
            re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
        )
    ]


def examples(page, language):
    return [each.values[0] for each in blocks(language) if each.id.startswith(f"docs/{page}-")]


@pytest.fixture
def checkout(tmp_path):
    """Stands for the repository's root, so that an example may write files."""
    for name in ("examples", "etc"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_print_what_they_say(code, checkout):
    result = python(code, cwd=checkout)
    assert result.returncode == 0, result.stderr
    for promised in re.findall(r"# prints: (.*)", code):
        assert promised in result.stdout


@pytest.mark.parametrize("text", blocks("ini"))
def test_ini_examples_are_valid(text, ini):
    assert ie.read_config(ini(text)).warnings == ()


@pytest.mark.parametrize(
    "text",
    [
        *blocks("ini"),
        *(pytest.param(p.read_text(), id=p.name) for p in sorted((ROOT / "etc").rglob("*.ini"))),
    ],
)
def test_tizens_parser_reads_every_ini(text):
    assert real_reading(text.encode()) is not None


@pytest.mark.parametrize("transcript", blocks("console"))
def test_transcripts_of_the_bundled_example_are_true(transcript, checkout):
    """A command runs if it names the bundled files. Digits and lines with ... may differ."""
    assert transcript.startswith("$ ")
    for step in transcript.split("$ ")[1:]:
        command, *promised = step.splitlines()
        if not re.match(r"inference-engine .*(examples/digits|etc/cpu-only)", command):
            continue
        program, *arguments = shlex.split(command, comments=True)
        printed = subprocess.run(
            [Path(sys.executable).with_name(program), *arguments],
            cwd=checkout,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ).stdout
        for line in promised:
            assert "..." in line or _outline(line) in _outline(printed)


@pytest.mark.parametrize(
    "line",
    [
        line
        for block in blocks("sh") + blocks("console")
        for line in re.findall(r"(?m)^(?:\$ )?inference-engine ([^|\n]*)", block.values[0])
    ],
)
def test_commands_are_ones_that_the_parser_takes(line):
    name, *arguments = shlex.split(line, comments=True)
    app = typer.Typer(add_completion=False)
    app.command()(importlib.import_module(f"inference_engine.cli.{name}").command)
    assert typer.main.get_command(app).make_context(name, arguments).args == []


def test_the_descriptors_are_read(tmp_path):
    (general,), (detector,) = examples("models.md", "yaml"), examples("vision.md", "yaml")
    (tmp_path / "labels.txt").write_text((DIGITS / "labels.txt").read_text())
    (tmp_path / "detector.tvn").write_bytes(bytes(4096))
    add_model(tmp_path / "detector.tflite", shape=(1, 240, 320, 3))
    add_model(tmp_path / "yolo.tflite")
    (tmp_path / "general.yaml").write_text(general)
    (tmp_path / "detector.yaml").write_text(detector)
    with ie.load(tmp_path / "general.yaml") as session:
        assert session.descriptor.preprocess.mean == (104, 117, 123)
    with ie.load(tmp_path / "detector.yaml") as session:
        assert session.descriptor.decode.kind == "yolov8"


def test_the_manifest_joins_two_models(tmp_path):
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata" / "MANIFEST").write_text(*examples("plans.md", "json"))
    add_model(tmp_path / "features.tflite", amount=2.0)
    add_model(tmp_path / "head.tflite", amount=10.0)
    with ie.load(tmp_path) as session:
        assert session.run(np.ones((1, 4)))[0].tolist() == [[13] * 4]


@pytest.mark.slow
def test_the_plugin_of_the_guide_passes_the_guides_test(install_plugin, tmp_path):
    require("onnxruntime")
    declaring, computing, _, testing = examples("plugins.md", "py")
    project = tomllib.loads(*examples("plugins.md", "toml"))["project"]
    ((name, module),) = project["entry-points"]["inference_engine"].items()
    package = tmp_path / "site" / "my_package"
    package.mkdir()
    for file, text in {"__init__": "", "plugin": declaring, "runner": computing}.items():
        (package / f"{file}.py").write_text(text)
    install_plugin(name, module=module)
    (tmp_path / "test_mine.py").write_text(testing)
    done = python("import pytest; raise SystemExit(pytest.main(['test_mine.py']))", cwd=tmp_path)
    assert done.returncode == 0, done.stdout


def test_the_rewrite_of_the_guide_keeps_the_answer():
    scope = {}
    exec(examples("plugins.md", "py")[2], scope)
    graph = GraphBuilder()
    square = graph.op("SQUARE", [graph.input("x", [2])])
    model = Model(data=graph.build([square]), format="tflite")
    rewritten = scope["prepare"](model, "cpu", {}).data
    editor = Editor.open(rewritten, "tflite")
    assert [editor.kind(each) for each in editor.operators] == ["MUL"]
    with ie.load(rewritten) as session:
        assert session.run([-3, 4])[0].tolist() == [9, 16]


def _outline(text):
    return re.sub(r"[\d.,]*\d|[ \t]+", "", text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_each_key_has_a_row_of_its_own():
    def rows(*pages):
        text = "".join(page.read_text() for page in pages)
        return {normal_key(key) for key in re.findall(r"(?m)^\| `([^`]+)` \|", text)}

    core = {*options.CORE, *options.SELECTORS} - {"float_io"}
    assert rows(ROOT / "docs/ini.md") == core
    assert rows(ROOT / "docs/service.md") >= {option.name for option in service.OPTIONS}
    registry = discover()
    for name, point in registry.entry_points.items():
        if point.dist.name == "inference-engine":
            own = ROOT / "docs" / "backends" / f"{name}.md"
            shared = [ROOT / "docs/npu.md", ROOT / "docs/platform-ml-api.md"]
            assert rows(*([own] if own.exists() else shared)) >= set(registry.options(name)), name


def test_the_recipe_for_a_camera_names_what_it_sees(checkout):
    from inference_engine.vision.video import Recorder

    recorder = Recorder(str(checkout / "door.mp4"), 10)
    for _ in range(3):
        recorder.write(
            np.array(Image.open(ROOT / "examples/digits_detector/board.png").convert("RGB"))
        )
    recorder.close()
    detector = "examples/digits_detector/detector.yaml"
    done = python(examples("recipes.md", "py")[0], detector, "door.mp4", cwd=checkout)
    assert ["seven" in line for line in done.stdout.splitlines()] == [True] * 3, done.stderr


def onnx_file(path, text):
    onnx = pytest.importorskip("onnx")
    onnx.save(onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> ' + text), path)


def test_the_recipe_for_text_compares_two_sentences(checkout):
    tokenizers = pytest.importorskip("tokenizers")
    words = {word: index for index, word in enumerate(["a", "cat", "sleeps", "kitten", "naps"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(checkout / "tokenizer.json"))
    onnx_file(
        checkout / "model.onnx",
        """one_hot (int64[1, N] input_ids, int64[1, N] attention_mask, int64[1, N] token_type_ids)
        => (float[1, N, 5] last_hidden_state) <int64 depth = {5}, float[2] values = {0, 1}>
        { last_hidden_state = OneHot(input_ids, depth, values) }""",
    )
    done = python(examples("recipes.md", "py")[1], cwd=checkout)
    assert float(done.stdout or 0) == pytest.approx(1 / 3), done.stderr  # They share one word.


def test_the_recipe_for_audio_carries_the_state(checkout):
    with wave.open(str(checkout / "speech.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.full(64 + 3 * 512, 8192, np.int16).tobytes())
    onnx_file(
        checkout / "silero_vad.onnx",
        """total (float[1, N] input, float[2, 1, 128] state, int64 sr)
        => (float[1, 1] output, float[2, 1, 128] stateN) {
            level = ReduceMean(input)
            stateN = Add(state, level)
            most = ReduceMax(stateN)
            output = ReduceMean <axes = [0], keepdims = 0> (most)
        }""",
    )
    done = python(examples("recipes.md", "py")[2], cwd=checkout)
    assert done.stdout.split() == ["0.25", "0.50", "0.75"], done.stderr
