"""A trial run at load, in a worker, compared with the reference on every output."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from inference_engine._util.log import warn
from inference_engine._util.text import listing
from inference_engine.cache import findings
from inference_engine.config import table
from inference_engine.errors import (
    BackendCrashError,
    InferenceError,
    InferenceTimeoutError,
    InputError,
    ModelError,
)
from inference_engine.isolation import software
from inference_engine.isolation.binding import Binding
from inference_engine.models.source import Source
from inference_engine.routing.route import Route
from inference_engine.runner import Model, Runner, RunnerSpec, open_runner
from inference_engine.verification.faults import is_passing, lifetime, retried
from inference_engine.verification.judge import Judge
from inference_engine.verification.reference import (
    Exam,
    Reference,
    UnderLoadTimeout,
    error_like,
    time_limited,
)
from inference_engine.verification.samples import Samples
from inference_engine.verification.smoke import smoke_test
from inference_engine.verification.tolerance import Tolerance, tolerance_for
from inference_engine.verification.trials import GENERATED, KNOWN, REAL
from inference_engine.verification.wrapper import StandIn, tensors_of

#: After so many seconds, a slow route gets only the first trial of each series.
_PATIENCE = 30.0
#: The `code` of the error for a route that fails its trials.
FAILED = "failed-verification"


class Standard(NamedTuple):
    """What a route is held to: the reference's answers for `model`, and the known answers.

    The route may run another file, such as a compiled one, as long as a StandIn can be made of it.
    """

    reference: Reference
    model: Model
    samples: Samples

    @property
    def key(self) -> list[Any]:
        """Its part of a cache key. The content of the samples counts apart."""
        model = self.model
        entry = model.signature and model.signature.entry
        return [model.digest, entry, self.reference.identity(model.format), self.samples.key]


class Finding(NamedTuple):
    """A verdict in words, as the cache keeps it. One that `passed` may not have been `compared`."""

    text: str
    passed: bool = True
    compared: bool = False

    def admit(self, model: Model, label: str, strict: bool) -> None:
        """Refuse what failed. What was not compared is logged, or if `strict` refused."""
        if not self.passed:
            advice = "Ask for another backend, or declare a fallback."
            if model.format in ("tflite", "circle"):
                advice += f" To move only the faulty operators, set {table.OP_FALLBACK_HINT}."
            reason = f"{label} cannot run {model.name} correctly: {self.text}"
            raise ModelError(reason, advice=advice, code=FAILED)
        if self.compared:
            return
        if strict:
            raise ModelError(
                f"verify = strict refuses {model.name} on {label}. {self.text}",
                advice="To accept it unverified, set verify = yes.",
            )
        warn(f"{model.name} is not verified on {label}. {self.text}")


def open_verified(binding: Binding, model: Model, standard: Standard) -> tuple[Runner, Finding]:
    """Open the model if it passes its trials. Else ModelError."""
    standard = standard._replace(reference=standard.reference.beside(binding.route))
    spec = functools.cache(functools.partial(binding.spec, model))
    runner, finding = retried(lambda: _verified(binding, model, spec, standard))
    return runner or open_runner(spec()), finding


def within_patience() -> Callable[[], bool]:
    """For `Judge.run`, from now on."""
    deadline = time.monotonic() + _PATIENCE
    return lambda: time.monotonic() < deadline


def finding_of(judge: Judge, reference: str | None, excuse: str | None = None) -> Finding:
    """What it says of a route, that it passed. `excuse` is why the reference gave no answers."""
    counts = judge.counts
    if judge.uncompared:
        why = f"on {reference}, no trial input changes its outputs enough"
        if judge.is_lost_in_noise:
            why = "a rounding error changes its outputs about as much as a wrong answer would"
        remedy = "real inputs with their outputs" if excuse else "real inputs"
        return Finding(
            f"It passed a trial run, but was not compared: {excuse or why}. To compare "
            f"{judge.uncompared}, name {'more ' * bool(counts[REAL])}{remedy} in `samples`."
        )
    claims = []
    if not excuse and (count := counts[GENERATED] + counts[REAL]):
        claim = f"agrees with {reference} on {count} trial input{'s' * (count > 1)}"
        if len(judge.shapes) > 1:
            claim += f", shaped {listing(str(list(s)).replace(' ', '') for s in judge.shapes)}"
        claims.append(
            claim + (f", {counts[REAL]} of them from its samples" if counts[REAL] else "")
        )
    if counts[KNOWN]:
        claims.append(f"gives {counts[KNOWN]} known answer{'s' * (counts[KNOWN] > 1)}")
    return Finding(f"Verified: it {', and '.join(claims)}.", compared=True)


def _verified(
    binding: Binding, model: Model, spec: Callable[[], RunnerSpec], standard: Standard
) -> tuple[Runner | None, Finding]:
    """With the runner, where the route wants one in a worker."""
    in_worker, cache = binding.route.isolation == "process", binding.cache
    with contextlib.ExitStack() as stack:
        runner, identity, files = None, None, binding.files()
        if in_worker or binding.probe.version is None:
            runner = stack.enter_context(binding.open_in_worker(model.name, spec))
            identity = [runner.info.get(key) for key in ("version", "provider", "notes")]
            files |= software.libraries(runner.pids)
        name = findings.key(model.digest, standard.key, binding.fingerprint(), identity)
        if entry := findings.read(cache, "verdicts", name, files):
            cited = f"{entry[0]} (This verdict is from the cache in {cache.root}.)"
            finding = Finding(cited, *entry[1:])
        else:
            runner = runner or stack.enter_context(binding.open_in_worker(model.name, spec))
            files |= software.libraries(runner.pids)  # Now too, in case a trial ends the worker.
            finding, seconds = _tried(runner, binding.route, model, standard)
            if binding.route.fast_math and finding.passed and not finding.compared:
                finding = _by_its_scores(binding, model, standard) or finding
            files = software.with_links(files | software.libraries(runner.pids))
            rests_on = [*files, *standard.samples.files]
            findings.write(cache, "verdicts", name, finding, seconds, rests_on)
        _admit(finding, binding.route, model, standard)
        if in_worker:
            stack.pop_all()
    return runner if in_worker else None, finding


def _by_its_scores(binding: Binding, model: Model, standard: Standard) -> Finding | None:
    """A segmenter finds only background in generated pictures, but its scores do vary."""
    from inference_engine.models.tflite.cut import without_arg_max

    scores = model.format == "tflite" and model is standard.model and without_arg_max(model)
    if not scores:
        return None
    standard = Standard(standard.reference, scores, Samples(Source(model.name, (scores,))))
    with binding.open_in_worker(model.name, lambda: binding.spec(scores)) as runner:
        finding, _ = _tried(runner, binding.route, scores, standard)
    return finding._replace(text=f"{finding.text} That is of the scores behind its ARG_MAX.")


def _admit(finding: Finding, route: Route, model: Model, standard: Standard) -> None:
    if route.fast_math and not finding.compared:
        raise ModelError(finding.text)
    if model is not standard.model and not finding.passed:
        original = standard.model.name
        advice = f"Compile it again from {original}."
        if standard.samples.path is None:
            advice += " If it was, and that quantised it, name real inputs in `samples`."
        reason = f"{model.name} on {route.label} does not compute {original}: {finding.text}"
        raise ModelError(reason, advice=advice, code=FAILED)
    finding.admit(model, route.label, route.options["verify"] == "strict")


def _tried(runner: Runner, route: Route, model: Model, standard: Standard) -> tuple[Finding, float]:
    """With the finding comes for how many seconds it holds."""
    reference, original, samples = standard
    if model is not original:
        route = replace(route, compiled_tensors=tensors_of(runner))
        runner = StandIn(runner, model.name, original)
    tolerance = tolerance_for([original], route)
    exam = reference.exam(original, samples, tolerance, runner)
    try:
        return _examine(runner, route, standard, exam, tolerance), exam.lifetime
    except (InferenceError, InputError, ModelError) as error:
        late = isinstance(error, InferenceTimeoutError) or error.limit == "load timeout"
        text = f"its trial run failed. {error.reason}"
        if late:
            text = "its trial run went past `load timeout`, or the driver's `timeout`."
        if is_passing(error):
            reason = f"{model.name} cannot be verified on {route.label}: {text}"
            raise error_like(error, reason, "Raise that." if late else "Load it again.") from None
        if isinstance(error, BackendCrashError) and error.printed:  # Only this explains a crash.
            text += f" {' '.join(error.printed.split()).rstrip('.')}."
        return Finding(text, passed=False), min(lifetime(error), exam.lifetime)


def _examine(
    runner: Runner, route: Route, standard: Standard, exam: Exam, tolerance: Tolerance
) -> Finding:
    """It leaves the runner reset."""
    name = standard.reference.name(standard.model.format)
    limit = route.options["load_timeout"] or math.inf
    limited = UnderLoadTimeout(runner, limit)
    oracle = exam.oracle and time_limited(exam.oracle, time.monotonic() + limit)
    judge = Judge(limited, tolerance, oracle).run_all(exam.series, within_patience())
    if judge.suspect:
        source = "the known answer" if judge.counts[KNOWN] else name
        text = f"it disagrees with {source} on {judge.suspect.name}, where {judge.fault}."
        return Finding(text, passed=False)
    finding = finding_of(judge, name, exam.excuse)
    if not exam.series:
        _, real = standard.samples.read(runner)
        if refusal := smoke_test(limited, real[0].trials[0].inputs if real else None):
            # Only where the reference too refuses them all may the inputs be at fault.
            if not exam.no_valid_input:
                raise refusal
            finding = finding._replace(
                text=f"It was not tried, and so not compared: {name} too refuses every trial "
                f"input. To compare {judge.uncompared}, name real inputs in `samples`."
            )
    runner.reset()
    return finding
