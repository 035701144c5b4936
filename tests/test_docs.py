"""The examples in the README and the docs are run, and their links are followed."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import inference_engine as ie
from tests.doubles.iniparser import real_reading
from tests.support import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.relative_to(ROOT)}-{number}")
        for page in PAGES
        for number, block in enumerate(
            re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
        )
    ]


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
