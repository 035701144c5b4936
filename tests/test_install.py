"""The product works where pip put it, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import DIGITS, ROOT, missing

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_classifies_the_picture(tmp_path, way):
    copy = tmp_path / "copy"
    for name in ("inference_engine", "plugins", "etc"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if way == "git":
        if shutil.which("git") is None:
            missing("git is not installed")
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
            call(*git, *step)
        requirement = f"git+file://{copy}"
    else:
        call(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")

    # The dependencies are borrowed by path, which does not bring in the editable checkout.
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    (site,) = home.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    call(
        *PIP,
        "--python",
        home / "bin/python",
        "install",
        "--ignore-installed",
        *OFFLINE,
        requirement,
    )
    shutil.rmtree(copy)

    def installed(program, *arguments):
        return call(home / "bin" / program, *arguments, cwd=tmp_path)

    where = installed("python", "-c", "import inference_engine_tflite as m; print(m.__file__)")
    assert Path(where).is_relative_to(site)
    for backend in ("tflite", "mlapi"):
        arguments = [DIGITS / "digits.yaml", DIGITS / "seven.png", "--backend", backend]
        assert "seven" in installed("inference-engine", "run", *arguments).splitlines()[0]
    assert "[NPU backend]" in installed("inference-engine", "explain", "--template")
    for name, file in (("coral", "coral.ini"), ("service", "inference-engine.service")):
        assert installed("inference-engine", "template", name) == (ROOT / "etc" / file).read_text()
