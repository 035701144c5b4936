"""What an integrator can decide for an unchanged app."""

import numpy as np
import pytest

import inference_engine as ie
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from tests.support import add_model, python, require

NPU = "[NPU backend]\ntype = TRIV2\n"


@pytest.mark.parametrize(
    ("text", "asked", "served"),
    [
        ("[ONE]\nserved by = TFLITE", ("one",), "tflite/cpu"),
        ("[ONE]\nserved by = TFLITE", ("one", "gpu"), "tflite/gpu"),
        ("[ONE]\nserved by = tflite/CPU", ("one", "gpu"), "tflite/cpu"),
        ("[TFLITE]\nserved by = TFLITE/cpu", ("tflite", "gpu"), "tflite/cpu"),
        ("[ONE]\nserved by = ARMNN\n[ARMNN]\nserved by = OPENCV", ("one",), "opencv/cpu"),
        ("[ONE]\nserved by = TFLITE\nenabled = no", ("one",), "tflite/cpu"),
        ("[TFLITE]\nserved by = ONE", ("mlapi",), "one/cpu"),
        ("[DEFAULT]\nserved by = OPENCV", ("one",), "opencv/cpu"),
        ("[DEFAULT]\nserved by = OPENCV\n[ONE]\nserved by = none", ("one",), "one/cpu"),
        (NPU + "served by = TFLITE", ("auto", "npu"), "tflite/cpu"),
        (NPU + "[TRIV2]\nserved by = ONE/gpu", ("triv2",), "one/gpu"),
        (NPU + "[ONE]\nserved by = TRIV2", ("one",), "triv2/npu"),
        (NPU + "[TFLITE]\nserved by = ONE", ("tflite", "npu"), "triv2/npu"),
    ],
)
def test_served_by(ini, text, asked, served):
    route = ie.route(*asked, config=ini(text))
    assert f"{route.runtime}/{route.device}" == served


def test_the_serving_backend_takes_its_own_section_and_the_calls_general_options(ini, add):
    path = ini("[ONE]\nserved by = TFLITE\nthreads = 3\n[TFLITE]\ngive up after = 9")
    with ie.load(add, "one", config=path, timeout=7, python="/no/such/python") as session:
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[3, 4, 5, 6]]
        route = session.route
    keys = ("threads", "give_up_after", "timeout", "python")
    assert (route.backend, [route.options[key] for key in keys]) == ("one", [None, 9, 7, None])
    assert route.reasons[0] == f"{path}:2: [ONE] served by = TFLITE."


@pytest.mark.parametrize(
    "text",
    [
        "[ONE]\nserved by = ONE",
        "[ONE]\nserved by = TFLITE\n[TFLITE]\nserved by = ONE/gpu",
        NPU + "served by = ONE\n[ONE]\nserved by = TFLITE/npu",
    ],
)
def test_a_cycle_is_an_error_that_cites_its_lines(ini, text):
    with pytest.raises(ie.ConfigError, match=r"cycle(.|\n)*board.ini:\d: \[ONE\] served by"):
        ie.read_config(ini(text))


def test_a_backend_that_is_not_enabled_is_refused_and_passed_over(ini, add):
    require("one")
    off = "[TFLITE]\nenabled = no\n"
    with pytest.raises(ie.BackendUnavailableError, match=r"board.ini:2: \[TFLITE\] enabled = no"):
        ie.load(add, "tflite", config=ini(off))
    assert ie.route(model=add, config=ini(off)).runtime == "one"
    assert ie.route(model=add, config=ini(off + "[model *]\nbackend = TFLITE")).runtime == "one"
    assert ie.route("vivante", config=ini(off), fallback="tflite, one").runtime == "one"
    only = ini("[DEFAULT]\nenabled = no\n[ONE]\nenabled = yes")
    assert ie.route(model=add, config=only).runtime == "one"


def test_default_lies_under_every_section(ini, add):
    path = ini(
        f"[DEFAULT]\ntimeout = 1\nthreads = 1\n{NPU}timeout = 2\n[TRIV2]\n"
        "[TFLITE]\nthreads = 3\n[MLAPI]\nthreads = 4\n[model add.tflite]\nnice = 5"
    )
    routes = [ie.route(name, config=path) for name in ("opencv", "triv2", "one")]
    routes.append(ie.route("tflite", model=add, config=path))
    found = [(route.options["timeout"], route.options["threads"]) for route in routes]
    assert found == [(1, 1), (2, 4), (1, 4), (1, 3)]
    assert f"{path}:2: [DEFAULT] timeout = 1." in routes[0].reasons


def test_default_leaves_the_framework_to_each_section_as_tizen_does(ini, caplog):
    assert (
        ie.route("tflite", config=ini("[DEFAULT]\nAPI framework = MLAPI")).framework == "internal"
    )
    assert "each backend's own section" in caplog.text


def test_drop_ins_are_laid_over_the_file_in_order_of_name(ini, add, tmp_path, caplog):
    path = ini("[TFLITE]\nthreads = 1\ntimeout = 1\n[model *]\nnice = 1")
    (folder := tmp_path / "board.ini.d").mkdir()
    (folder / "20-b.INI").write_text("[tflite]\nthreads = 3\ncache = here", "utf-16")
    (folder / "10-a.ini").write_text("[TFLITE]\nthreads = 2\n[model a*]\nnice = 2")
    for litter in ("30.ini~", ".30.ini", "30.ini.dpkg-old", "README"):
        (folder / litter).write_text("[TFLITE]\nthreads = 9")
    route = ie.route("tflite", model=add, config=path)
    found = [route.options[key] for key in ("threads", "timeout", "nice", "cache")]
    assert found == [3, 1, 2, str(folder / "here")]
    assert f"{folder}/20-b.INI:2: [tflite] threads = 3." in route.reasons
    assert not caplog.messages


@pytest.mark.parametrize(
    ("text", "call", "expected", "warned"),
    [
        ("timeout = 2\nlocked = timeout", {"timeout": 9}, {"timeout": 2}, True),
        ("timeout = 2\nlocked = timeout", {"timeout": 2.0}, {"timeout": 2}, False),
        ("timeout = 2\nlocked = timeout", {"isolation": "none"}, {"isolation": "auto"}, True),
        ("isolation = none\nlocked = isolation", {"timeout": 1}, {"timeout": None}, True),
        ("locked = Give Up After", {"give_up_after": 9}, {"give_up_after": 5}, True),
        ("locked = API framework", {"api_framework": "mlapi"}, {"api_framework": "internal"}, True),
        ("locked = threads\n[TFLITE]\nlocked = nice", {"threads": 2}, {"threads": None}, True),
        ("locked = threads\n[TFLITE]\nlocked = none", {"threads": 2}, {"threads": 2}, False),
    ],
)
def test_a_locked_key_wins_over_the_call(ini, add, caplog, text, call, expected, warned):
    with ie.load(add, "tflite", config=ini("[DEFAULT]\n" + text), **call) as session:
        assert {key: session.route.options[key] for key in expected} == expected
        noted = any("which is ignored" in reason for reason in session.route.reasons)
    assert (noted, len(caplog.messages)) == (warned, warned)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("cpus = 4-7", (4, 5, 6, 7)),
        ("cpus = 0, 2 - 3 5", (0, 2, 3, 5)),
        ("cpus = all", None),
        ("nice = -5", -5),
        ("memory limit = 512 MiB", 512 << 20),
        ("memory limit = 1.5G", 3 << 29),
        ("memory limit = 500 MB", 500_000_000),
        ("environment = A=0,1, B = x y", (("A", "0,1"), ("B", "x y"))),
        ('environment = A="x, C=y", B=', (("A", "x, C=y"), ("B", ""))),
        ("retry after = never", None),
        ("retry after = 2 min", 120),
        ("spot check = 1000", 1000),
        ("spot check = 1", 1),
        ("spot check = off", None),
        ("verify = Strict", "strict"),
    ],
)
def test_values(ini, line, value):
    key = line.partition(" =")[0].replace(" ", "_")
    assert ie.route("tflite", config=ini(f"[TFLITE]\n{line}")).options[key] == value


@pytest.mark.parametrize(
    "line",
    [
        "cpus = 7-4",
        "nice = 20",
        "memory limit = 512",
        "memory limit = 1,5 GB",
        "environment = DEBUG",
        "environment = A=1 B=2",
        'environment = A="x;y"',
        "locked = backend",
        "spot check = 1,000",
        "cache = no",
        "locked = timout",
        "served by = TFLIGHT",
    ],
)
def test_a_doubtful_value_is_an_error(ini, line):
    with pytest.raises(ie.ConfigError, match=r"board.ini:2: "):
        ie.read_config(ini(f"[TFLITE]\n{line}"))


@pytest.mark.parametrize(
    "limit", [{"cpus": {0}}, {"nice": 0}, {"memory_limit": "1G"}, {"environment": {"A": "b:c"}}]
)
def test_a_limit_implies_a_worker(limit):
    assert ie.route("tflite", **limit).isolation == "process"
    with pytest.raises(ie.ConfigError, match="needs a worker"):
        ie.route("tflite", isolation="none", **limit)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("[model *]\ntimeout = 1\n[model a.tflite]\ntimeout = 2", None),
        ("[model b*]\nisolation = process\n[model a.tflite]\nthreads = 2", None),
        ("[model /usr/share/a.tflite]\nthreads = 2", "as in [model a.tflite]"),
    ],
)
def test_a_section_that_cannot_do_what_it_seems_to_is_warned_of(ini, text, warning):
    found = ie.read_config(ini(text)).warnings
    assert [warning in each for each in found] == ([True] if warning else [])


CONTINUED = """
import resource, sys, inference_engine as ie
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
print(len(ie.read_config(sys.argv[1]).section("tflite")["environment"].value[0][1]))
"""


def test_a_drop_in_adds_to_the_vendors_locks_until_it_says_none(ini, tmp_path):
    path = ini("[DEFAULT]\nlocked = timeout")
    (folder := tmp_path / "board.ini.d").mkdir()

    def granted():
        options = ie.route("tflite", config=path, timeout=9, threads=2).options
        return options["timeout"], options["threads"]

    (folder / "1.ini").write_text("[DEFAULT]\nlocked = threads")
    assert granted() == (None, None)
    (folder / "2.ini").write_text("[DEFAULT]\nlocked = none")
    (folder / "3.ini").write_text("[DEFAULT]\nlocked = threads")
    assert granted() == (9, None)
    (folder / "4.conf").touch()
    assert "4.conf is not read" in ie.read_config(path).warnings[0]


@pytest.mark.parametrize(
    ("line", "call"),
    [("timeout = 1", {"timeout": None}), ("API framework = MLAPI", {"api_framework": "internal"})],
)
def test_locked_isolation_keeps_the_worker_that_auto_gave(ini, line, call):
    path = ini(f"[TFLITE]\nlocked = isolation\n{line}")
    assert ie.route("tflite", config=path, **call).isolation == "process"


GUARDS = (
    "timeout = 1\nverify = strict\nisolation = process\nthreads = 2\nlocked = timeout, threads\n"
)


@pytest.mark.parametrize(
    ("text", "backend"),
    [
        (f"[ONE]\n{GUARDS}served by = TFLITE", "one"),
        (f"[ONE]\nserved by = ARMNN\n[ARMNN]\n{GUARDS}served by = TFLITE", "one"),
        (f"[ONE]\n{GUARDS}served by = TFLITE\n[TFLITE]\ntimeout = 5\nverify = no", "one"),
        (f"[ONE]\ntimeout = 5\nserved by = TFLITE\n[TFLITE]\n{GUARDS}", "one"),
        (f"[model *]\n{GUARDS}[model add.tflite]\nbackend = TFLITE", "auto"),
        (f"[model *]\n{GUARDS}[model add.tflite]\nbackend = ONE", "tflite"),
    ],
)
def test_safeguards_follow_a_request_to_whoever_serves_it(ini, add, text, backend):
    route = ie.route(backend, model=add, config=ini(text), timeout=30, threads=4)
    assert (route.runtime, route.isolation) == ("tflite", "process")
    assert [route.options[key] for key in ("timeout", "verify", "threads")] == [1, "strict", 2]


@pytest.mark.parametrize(
    ("text", "asked"),
    [("[ONE]", {"backend": "one"}), ("[NPU backend]\ntype = TRIV2", {"device": "npu"})],
)
def test_those_of_mlapi_follow_a_request_that_it_would_have_served(ini, add, text, asked):
    config = ini(f"[MLAPI]\ntimeout = 2 s\nlocked = timeout\n{text}\nserved by = TFLITE")
    route = ie.route(model=add, config=config, timeout=30, **asked)
    assert (route.runtime, route.isolation, route.options["timeout"]) == ("tflite", "process", 2)


def test_the_variables_of_a_call_stay_whole():
    variables = {"A": "x,B=y", "C": 'say "z"', "D": ""}
    assert dict(ie.route("tflite", environment=variables).options["environment"]) == variables


def test_a_long_run_of_continuation_lines_is_read_in_proportion(ini):
    result = python(CONTINUED, ini("[TFLITE]\nenvironment = A=\\\n" + "b\\\n" * 300_000))
    assert result.stdout == "300000\n", result.stderr


PLUGIN = """
from inference_engine.plugin import Backend, Option, hookimpl
from inference_engine_tflite.runner import TFLiteRunner

class Echo(TFLiteRunner):
    def __init__(self, model, device, options):
        super().__init__(model, "cpu", {})
        self.info = {"notes": [f"It got {options[key]!r}." for key in ("priority", "library")]}

@hookimpl
def inference_engine_backends():
    options = [Option(name="priority", choices=("CUDA", "ROCm")), Option(name="library")]
    return [Backend(name="acme", runner=f"{__name__}:Echo", formats={"tflite"},
                    devices={"cpu", "npu"}, options=options)]
"""


def test_a_plugins_options_are_its_own_whatever_their_names(install_plugin, ini, add):
    install_plugin("acme", source=PLUGIN)
    path = ini(
        "[ACME]\npriority = CUDA\nlibrary = very\n[model *]\nbackend = ONE\nprovider = builtin"
    )
    assert ie.route(model=add, config=path).options["provider"] == "builtin"
    with ie.load(add, "acme", config=path) as session:
        assert session.route.reasons[-2:] == ("It got 'cuda'.", "It got 'very'.")
        assert session.route.isolation == "none"


def test_a_third_party_can_be_the_npu(install_plugin, ini, add):
    install_plugin("acme", source=PLUGIN)
    with ie.load(add, device="npu", config=ini("[NPU backend]\ntype = ACME")) as session:
        assert (session.route.runtime, session.route.device) == ("acme", "npu")
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[3, 4, 5, 6]]


def test_pools_and_failover_agree_on_when_tensors_are_the_same(install_plugin, faulty, tmp_path):
    install_plugin("renaming", source=RENAMING)
    model, x = add_model(tmp_path / "m.tflite"), np.ones((1, 4), np.float32)
    with ie.Pool(model, members=[{"backend": "faulty"}, {"backend": "renaming"}]) as pool:
        assert pool.infer({"x": x})["y"].tolist() == [[3] * 4]
    options = {"isolation": "process", "give_up_after": 1, "fallback": "renaming"}
    with ie.load(model, "faulty", plant="crash", **options) as session:
        with pytest.raises(ie.BackendCrashError):
            session.run(x)
        assert session.infer({"x": x})["y"].tolist() == [[3] * 4]
        assert session.route.runtime == "renaming"


RENAMING = """
from dataclasses import replace
from inference_engine.plugin import Backend, hookimpl
from inference_engine_tflite.runner import TFLiteRunner

class Renaming(TFLiteRunner):
    def __init__(self, model, device, options):
        super().__init__(model, device, options)
        self.inputs = (replace(self.inputs[0], name="input0"),)
        self.outputs = (replace(self.outputs[0], name="output0"),)

@hookimpl
def inference_engine_backends():
    return [Backend(name="renaming", runner=f"{__name__}:Renaming", formats={"tflite"})]
"""


def test_in_the_service_every_route_has_a_worker(ini):
    config = ini("[TFLITE]\nisolation = service\n[OPENCV]\nisolation = none")
    assert ie.route("tflite", config=config).isolation == "service"
    daemon = Loader(config, serving=True)
    assert {daemon.route(Request(name)).isolation for name in ("tflite", "opencv")} == {"process"}
