"""`tune` always shows what fast math gains, and stores it only when asked."""

import numpy as np
import pytest

import inference_engine as ie
from tests.support import cli

pytestmark = pytest.mark.slow

#: y = x + 2 in 5 ms. With fast math it takes no time, and is off by the option `error`.
_TURBO = """
import time

from inference_engine.plugin import Backend, Option, hookimpl
from inference_engine.runner import Runner, deliver

class Turbo(Runner):
    def __init__(self, model, device, options):
        super().__init__(model, device, options)
        self.fast, self.error = options["fast_math"], options["error"]

    def run(self, inputs, out=None):
        time.sleep(0 if self.fast else 0.005)
        return deliver([inputs[0] + 2 + (self.error if self.fast else 0)], out)

@hookimpl
def inference_engine_backends():
    options = [Option(name="error", type=float, default=0.001)]
    fields = {"formats": ["tflite"], "options": options, "fast_math": {"cpu": "it hurries"}}
    return [Backend(name="turbo", runner=f"{__name__}:Turbo", **fields)]
"""


@pytest.fixture
def tune(install_plugin, cache, add, tmp_path):
    install_plugin("turbo", source=_TURBO)
    flags = "-b", "turbo", "-s", "threads=1", "--write", "-c", tmp_path / "board.ini"
    return lambda *more: cli("tune", add, *more, *flags).stdout


def test_the_gain_is_shown_and_stored_only_when_asked(tune, add, tmp_path):
    config, folder = tmp_path / "board.ini", tmp_path / "samples"
    folder.mkdir()
    for n in range(3):
        np.save(folder / f"{n}.npy", np.float32([[1, 5, 3, 4]]) * (n + 1))
    assert "on 3 of 3 samples. To use it, add --fast-math." in tune(folder)
    assert "fast math" not in config.read_text()
    assert "Winner: turbo/cpu, 1 thread, fast math" in tune("--fast-math")
    with ie.load(add, config=config) as session:
        assert (session.route.runtime, session.route.fast_math) == ("turbo", True)
    assert "turbo/cpu (fast math)" in cli("compare", add, "-b", "turbo", "-c", config).stdout


def test_the_winners_own_section_does_not_turn_it_on_unasked(tune, add, tmp_path):
    (config := tmp_path / "board.ini").write_text("[TURBO]\nfast math = yes\n")
    assert "Winner: turbo/cpu" in tune()
    assert not ie.route(model=add, config=config).options["fast_math"]


def test_fast_math_that_is_wrong_never_wins(tune, tmp_path):
    assert "Fast math could not be used" in tune("--fast-math", "-s", "error=1")
    assert "fast math" not in (tmp_path / "board.ini").read_text()
