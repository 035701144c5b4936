"""An app that has no free descriptor for a moment. Not even an import works then."""

from tests.support import python

_APP = """
import contextlib, os, resource, sys, time
from inference_engine import Config, InferenceEngineError, load

@contextlib.contextmanager
def starved():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        yield
    except InferenceEngineError as error:
        print(type(error).__name__, error.transient, repr(error.advice))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
"""


def test_a_worker_that_died_while_idle_is_logged_once(add):
    code = f"""{_APP}
session = load(sys.argv[1], "tflite", timeout=60)
session.run([[1, 2, 3, 4]])
os.kill(session.worker_pids[0], 9)
for _ in range(3):
    with starved():
        session.run([[1, 2, 3, 4]])
print(session.run([[1, 2, 3, 4]])[0], session.stats.crashes, session.stats.restarts)
"""
    result = python(code, add)
    refusals = ["BackendUnavailableError True ''"] * 3
    assert result.stdout.splitlines() == [*refusals, "[[3. 4. 5. 6.]] 1 1"]
    assert [line.split(": ")[1] for line in result.stderr.splitlines()] == ["crash", "restart"]


def test_errors_and_warnings_are_still_ours_and_no_plugin_is_lost(add):
    code = f"""{_APP}
import difflib, importlib.metadata
from inference_engine._util.log import warn
for config in None, Config():
    with starved():
        load(sys.argv[1], "tflite", config=config)
session = load(sys.argv[1], "tflite")
with starved():
    warn("a warning")
    session.run({{"z": [[1, 2, 3, 4]]}})
"""
    result = python(code, add)
    lines = result.stdout.splitlines()
    assert lines[:2] == ["ConfigError True ''", "BackendUnavailableError True ''"], result.stderr
    assert lines[2].startswith("InputError False") and "a warning\n" in result.stderr
