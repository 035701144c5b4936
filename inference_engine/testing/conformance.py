"""The tensor contract and the plugin contract, as tests that any backend can inherit."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest

from inference_engine.config.registry import discover
from inference_engine.errors import InferenceError, InputError, ModelError
from inference_engine.session.session import Session
from inference_engine.tensors import Array
from inference_engine.testing.cases import BUILDERS, Case, unknown_operator
from inference_engine.testing.subject import Subject

_SUBJECT = pytest.StashKey[Subject]()

_DECLARE = """
from inference_engine.config import registry
point, name, options = given()
def packages(): return {module.partition(".")[0] for module in sys.modules}
before = packages()
registry.register([point]).probe(name, options)
print(*packages() - before)
"""
_OPEN = """
import importlib
from inference_engine.runner import open_runner
before = set(sys.modules)
spec, inputs, runtime_is_here = given()
if runtime_is_here:
    runner = open_runner(spec)
    runner.run(inputs)
    runner.close()
else:
    try:
        importlib.import_module(spec.runner.partition(":")[0])
    except ImportError:
        pass
print(*set(sys.modules) - before)
"""
_LOAD_EACH = """
import numpy, inference_engine as ie
models, arguments = given()
for title, model in models.items():
    print("trying", title, file=sys.stderr, flush=True)
    try:
        with ie.load(model, **arguments) as session:
            session.run(*(numpy.ones(s.smallest_shape, s.dtype) for s in session.inputs))
    except ie.InferenceEngineError:
        continue
    sys.exit(f"{title} ran without an error")
"""


class Conformance:
    """Subclass it under a name that starts with Test, and set `backend`.

    It builds its own tflite, circle and ONNX models. For any other format FORMAT, add a method
    `case_FORMAT(self, directory)` that returns a Case, and more as `case_FORMAT_anything`.
    """

    backend: ClassVar[str]
    device: ClassVar[str | None] = None
    #: An INI's path or a Config. The machine's own INI is never read.
    config: ClassVar[Any] = None
    options: ClassVar[Mapping[str, Any]] = {}
    #: By default, all that the plugin declares.
    formats: ClassVar[Collection[str] | None] = None
    #: Models for which a ModelError at load is also right: `stateful`, or `circle_stateful`.
    may_refuse: ClassVar[Collection[str]] = ()
    #: How far floats may be off in the models that the suite builds. Half precision needs 1e-2.
    tolerance: ClassVar[float] = 1e-5

    def set_up(self, directory: Path) -> Mapping[str, Any]:
        """Runs once, before the tests. Returns more arguments for `load`, such as `config`."""
        return {}

    # A test takes `each` for every model, `name` for every one that must load, or `first` for one
    # of each format.
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        names = list(self._builders())
        required = [name for name in names if not self._may_refuse(name)]
        firsts = {name.partition("_")[0]: name for name in reversed(required)}
        for argument, values in ("each", names), ("name", required), ("first", firsts.values()):
            if argument in metafunc.fixturenames:
                metafunc.parametrize(argument, sorted(values))

    # Kept on the class's node by hand: pytest 8 and 9 share no form of a class-scoped method.
    @pytest.fixture
    def subject(self, request: Any, tmp_path_factory: pytest.TempPathFactory) -> Subject:
        node: pytest.Class = request.node.getparent(pytest.Class)
        if _SUBJECT not in node.stash:
            directory, patch = tmp_path_factory.mktemp("conformance"), pytest.MonkeyPatch()
            arguments = {"backend": self.backend, "device": self.device, "config": self.config}
            arguments |= {**self.options, **self.set_up(directory)}
            node.stash[_SUBJECT] = Subject(arguments, self._builders(), directory)
            # A verdict on an earlier state of the plugin's code must not be reused.
            patch.setenv("INFERENCE_ENGINE_CACHE", str(directory / "cache"))
            node.addfinalizer(patch.undo)
            node.addfinalizer(lambda: node.stash.__delitem__(_SUBJECT))
            node.addfinalizer(node.stash[_SUBJECT].close)
        return node.stash[_SUBJECT]

    def test_every_format_has_a_model(self) -> None:
        required = (name for name in self._builders() if not self._may_refuse(name))
        untested = set(self._formats()) - {name.partition("_")[0] for name in required}
        assert not untested, "add a method case_FORMAT for each of these, or narrow `formats`"

    def test_declaring_and_probing_import_no_runtime(self, subject: Subject) -> None:
        point, binding = subject.entry_point(), subject.binding()
        done = subject.apart(_DECLARE, (point, binding.route.runtime, dict(binding.route.options)))
        assert done.returncode == 0, done.stderr
        own = {"inference_engine", *(_package(s) for s in (point.value, binding.backend.runner))}
        imported = set(done.stdout.split()) - own - sys.stdlib_module_names
        assert not {name for name in imported if not name.startswith("_sysconfigdata")}

    def test_the_runner_needs_nothing_of_the_apps_side(self, subject: Subject, first: str) -> None:
        binding = subject.binding()
        spec = binding.spec(subject.model(first))
        done = subject.apart(_OPEN, (spec, subject.case(first).sample(0), not binding.python))
        assert done.returncode == 0, done.stderr
        core = {name for name in done.stdout.split() if name.startswith("inference_engine.")}
        core = {name for name in core if not name.startswith("inference_engine.cache.")}
        assert not core, "a worker under another Python may lack what these need"

    def test_the_signature_is_the_files(self, subject: Subject, name: str) -> None:
        _check_signature(subject.case(name), subject.session(name))

    def test_results_are_right(self, subject: Subject, each: str) -> None:
        case = subject.case(each)
        if not self._may_refuse(each):
            _check_runs(case, subject.session(each))
            return
        try:
            session = subject.load(case.model)
        except ModelError:
            return
        with session:
            _check_signature(case, session)
            _check_runs(case, session)

    def test_the_caller_owns_the_outputs(self, subject: Subject, name: str) -> None:
        case, session = subject.case(name), subject.session(name)
        inputs = case.sample(0)
        results = session.run(*inputs)
        later = session.run(*case.sample(1))
        for position, result in enumerate(results):
            assert result.flags.writeable
            for other in (*inputs, *later, *results[:position]):
                assert not np.shares_memory(result, other)
        case.check(inputs, results)

    def test_inputs_are_left_as_they_were(self, subject: Subject, name: str) -> None:
        case, session = subject.case(name), subject.session(name)
        inputs = case.sample(0)
        session.run(*inputs)
        session.run(*case.sample(1))
        np.testing.assert_equal(inputs, case.sample(0))

    def test_out_is_filled_and_not_kept(self, subject: Subject, name: str) -> None:
        case, session = subject.case(name), subject.session(name)
        inputs = case.sample(0)
        shapes = map(np.shape, case.compute(*inputs))
        out = [np.zeros(shape, s.dtype) for shape, s in zip(shapes, case.outputs, strict=True)]
        session.run(*inputs, out=out)
        session.run(*case.sample(1))
        case.check(inputs, out)

    def test_odd_inputs_work(self, subject: Subject, name: str) -> None:
        case = subject.case(name)
        inputs = case.sample(0)
        for change in (_read_only, _strided, _byte_swapped, _widened, np.ndarray.tolist):
            case.check(inputs, subject.session(name).run(*map(change, inputs)))
        by_name = {spec.name: array for spec, array in zip(case.inputs, inputs, strict=True)}
        case.check(inputs, subject.session(name).run(by_name))

    def test_other_shapes_are_followed_or_refused(self, subject: Subject, name: str) -> None:
        case = subject.case(name)
        for extent in (3, 2):
            inputs = case.sample(extent, extent)
            try:
                results = subject.session(name).run(*inputs)
            except InputError:
                assert any(spec.dynamic for spec in case.inputs)
            else:
                case.check(inputs, results)
        if case.inputs:
            with pytest.raises(InputError):
                subject.session(name).run(*(np.stack([a, a], -1) for a in case.sample(0)))
        _check_runs(case, subject.session(name))

    def test_only_a_stateful_model_remembers_until_reset(self, subject: Subject, name: str) -> None:
        case, session = subject.case(name), subject.session(name)
        inputs = case.sample(0)
        before = [result.copy() for result in session.run(*inputs)]
        session.run(*case.sample(1))
        same = all(map(functools.partial(np.allclose, atol=1e-5), before, session.run(*inputs)))
        assert (session.stateful, not same) == (case.stateful, case.stateful)
        session.reset()
        case.check(inputs, session.run(*inputs))

    def test_threads_may_share_a_session(self, subject: Subject, first: str) -> None:
        case, session = subject.case(first), subject.session(first)
        samples = [case.sample(seed) for seed in range(1 if case.stateful else 16)]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda inputs: session.run(*inputs), samples))
        for inputs, outputs in zip(samples, results, strict=True):
            case.check(inputs, outputs)

    def test_closing_one_session_leaves_the_others(self, subject: Subject, first: str) -> None:
        case, other = subject.case(first), subject.session(first)
        inputs = case.sample(0)
        with subject.load(case.model, **subject.bare) as session:
            results = session.run(*inputs)
        case.check(inputs, results)
        with pytest.raises(InferenceError, match="closed"):
            session.run(*inputs)
        _check_runs(case, other)

    def test_closing_a_runner_twice_is_harmless(self, subject: Subject, first: str) -> None:
        runner = subject.binding(**subject.bare).open(subject.model(first))
        runner.close()
        runner.close()

    def test_a_model_is_its_bytes_and_not_its_files(
        self, subject: Subject, first: str, tmp_path: Path
    ) -> None:
        case, model = subject.case(first), subject.model(first)
        # A plan's segment has no path at all.
        gone = tuple(str(tmp_path / Path(path).name) for path in model.paths)
        model = replace(model, paths=() if model.format in ("tflite", "circle") else gone)
        runner = subject.binding(**subject.bare).open(model)
        try:
            case.check(case.sample(0), runner.run(case.sample(0)))
        finally:
            runner.close()

    def test_a_damaged_model_is_an_error_that_the_app_outlives(
        self, subject: Subject, first: str, tmp_path: Path
    ) -> None:
        model = subject.model(first)
        data, name = model.data, Path(model.paths[0]).name
        spoiled = {"truncated": data[: len(data) // 3], "scrambled": data[:8] + data[:7:-1]}
        models = {
            f"the {title} model": subject.spoiled(first, tmp_path / title, name, content)
            for title, content in spoiled.items()
        }
        if (format := first.partition("_")[0]) in BUILDERS:
            models["an unknown operator"] = [unknown_operator(tmp_path / f"unknown.{format}")]
        done = subject.apart(_LOAD_EACH, (models, subject.arguments))
        assert done.returncode == 0, done.stderr

    def test_the_default_route_prints_nothing_on_stdout(
        self, subject: Subject, first: str, capfd: pytest.CaptureFixture[str]
    ) -> None:
        case = subject.case(first)
        with subject.load(case.model) as session:
            _check_runs(case, session)
        assert capfd.readouterr().out == ""

    def test_mlapi_gives_the_same_in_a_worker(self, subject: Subject, first: str) -> None:
        case = subject.case(first)
        with subject.load(case.model, api_framework="MLAPI", isolation="process") as session:
            assert (session.route.framework, len(session.worker_pids)) == ("mlapi", 1)
            _check_signature(case, session)
            _check_runs(case, session)

    def _formats(self) -> Collection[str]:
        if self.formats is not None:
            return self.formats
        return sorted(discover().get(self.backend.lower()).format_names)

    def _builders(self) -> dict[str, Callable[[Path], Case]]:
        """Each model's maker, by FORMAT_KIND. An author's own takes the place of ours."""
        ours: dict[str, Callable[[Path], Case]] = {
            f"{format}_{build.__name__}": functools.partial(self._build, build, format)
            for format in self._formats()
            for build in BUILDERS.get(format, ())
        }
        return ours | {n[5:]: getattr(self, n) for n in dir(self) if n.startswith("case_")}

    def _build(self, build: Callable[[Path], Case], format: str, directory: Path) -> Case:
        return replace(build(directory / f"{build.__name__}.{format}"), tolerance=self.tolerance)

    def _may_refuse(self, name: str) -> bool:
        return name in self.may_refuse or name.partition("_")[2] in self.may_refuse


def _package(import_string: str) -> str:
    return import_string.partition(":")[0].partition(".")[0]


def _check_signature(case: Case, session: Session) -> None:
    for declared, found in (case.inputs, session.inputs), (case.outputs, session.outputs):
        assert len(found) == len(declared)
        for spec, given in zip(declared, found, strict=True):
            assert replace(given, shape=spec.shape) == spec
            assert spec.accepts(given.shape), "only a dimension of -1 may be refined"


def _check_runs(case: Case, session: Session) -> None:
    for seed in range(3):
        if seed:
            session.reset()
        case.check(case.sample(seed), session.run(*case.sample(seed)))


def _read_only(array: Array) -> Array:
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def _strided(array: Array) -> Array:
    return np.stack([array, np.zeros_like(array)], -1)[..., 0]


def _byte_swapped(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder())


def _widened(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype.kind == "f" else array
