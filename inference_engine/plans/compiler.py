"""Takes a model or a package through the stages, and returns the Runner that serves it."""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from inference_engine._util.frozen import FrozenDict
from inference_engine._util.text import listing
from inference_engine.cache import findings
from inference_engine.contract import refine
from inference_engine.errors import (
    BackendCrashError,
    BackendUnavailableError,
    ConfigError,
    InferenceEngineError,
    ModelError,
)
from inference_engine.isolation import software
from inference_engine.isolation.binding import Binding
from inference_engine.models.source import Package, Source, models_of
from inference_engine.models.tflite.graph import Graph, ranges
from inference_engine.models.tflite.irregular import GRAPH_FORMATS, irregularities
from inference_engine.plans import passes
from inference_engine.plans.assembly import Assembly, input_specs
from inference_engine.plans.executor import PlanRunner
from inference_engine.plans.hosts import Hosts, identity
from inference_engine.plans.lowering import Lowering, lower, pinned
from inference_engine.plans.package import EDGE, add_package
from inference_engine.plans.pins import resolve_pins
from inference_engine.plans.plan import Move
from inference_engine.plans.probing import Prober, patience
from inference_engine.runner import Model, Runner
from inference_engine.verification.faults import retried
from inference_engine.verification.reference import Reference
from inference_engine.verification.samples import Samples
from inference_engine.verification.smoke import try_samples
from inference_engine.verification.tolerance import tolerance_for
from inference_engine.verification.verify import Standard, open_verified

_log = logging.getLogger("inference_engine")


class _Member:
    """One model to be served, and what has been decided about it."""

    def __init__(self, standard: Standard, binding: Binding) -> None:
        self.standard, self.model = standard, standard.model
        self.binding, self.label = binding, binding.label
        self._cache = binding.cache.path("plans")
        self.irregular = (
            [] if binding.backend.takes_irregular_graphs else irregularities(self.model)
        )
        self.lowering = Lowering()
        #: What the runtimes said of themselves when a remembered lowering was found, by label.
        self.remembered: dict[str, Any] | None = None

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.model)

    def cite(self, verdict: str) -> str:
        if self.remembered is None:
            return verdict
        return f"{verdict} (This verdict is from the cache in {self._cache}.)"


class Compiler:
    """Serves one route.

    `entries` has each NAME[/device] of its options bound, or why not. `readers` has the same for
    each format in a package that the route's own backend does not read.
    """

    def __init__(
        self,
        binding: Binding,
        entries: Mapping[str, Binding | InferenceEngineError],
        reference: Reference,
        readers: Mapping[str, Binding | InferenceEngineError] = FrozenDict(),
    ) -> None:
        self._readers = readers
        self._binding, self._entries, self._reference = binding, entries, reference
        self._options, self._chosen = binding.route.options, binding.label
        self._bindings = {binding.label: binding}
        self._notes: list[str] = []

    def open(self, form: Model | Package, samples: Samples) -> tuple[Runner, list[str], bool]:
        """The runner, a plan only if it has to be, its notes, and whether it is verified."""
        models = models_of(form)
        by_index = any(key.isdecimal() for key, _ in self._options["op_backends"])
        if by_index and len(models) > 1:
            raise ConfigError(
                f"op backends pins an operator by index, but {form.name} holds several models. "
                "Pin by type."
            )
        # A package's samples fit none of its models.
        own = samples if isinstance(form, Model) else Samples(Source(form.name, models))
        members = [_Member(Standard(self._reference, m, own), self._reader(m)) for m in models]
        try:
            runner = self._open_unless_stale(form, members)
            if runner is None:
                runner, _ = self._open(form, members, use_cache=False)
        except ModelError as error:
            if len(members) > 1 or not members[0].irregular:
                raise
            cause = f"{form.name} has {listing(members[0].irregular)}, so it has to be rewritten."
            raise error.reworded(f"{cause} {error.reason}") from error.__cause__
        notes = list(self._notes)
        for member in members:
            notes += self._explain(member, f"{member.model.name}: " if len(members) > 1 else "")
        found = [member.lowering.finding for member in members]
        verified = all(finding and finding.compared for finding in found)
        if own is not samples and samples.path and self._options["verify"] != "no":
            try:
                judge = try_samples(runner, samples, tolerance_for(models, self._binding.route))
            except BaseException:
                runner.close()
                raise
            if not judge.uncompared:
                return runner, [*notes, "Verified: the package gives its known answers."], True
        return runner, notes, verified

    def _reader(self, model: Model) -> Binding:
        reader = self._readers.get(model.format, self._binding)
        if isinstance(reader, InferenceEngineError):
            raise reader.reworded(
                f"No backend can run {model.name} of this package. {reader.reason}"
            )
        if reader is not self._binding:
            self._notes.append(
                f"{reader.label} runs {model.name}, as {self._chosen} does not read the "
                f"{model.format} format."
            )
        return self._bindings.setdefault(reader.label, reader)

    def _open_unless_stale(
        self, form: Model | Package, members: Sequence[_Member]
    ) -> Runner | None:
        """None where a runtime whose version is not in the cache's key may have been replaced."""
        try:
            runner, identities = self._open(form, members, use_cache=True)
        except (ModelError, BackendCrashError):
            if self._versioned or all(member.remembered is None for member in members):
                raise
            return None
        if any(
            identities.get(label, old) != old
            for member in members
            for label, old in (member.remembered or {}).items()
        ):
            runner.close()
            return None
        return runner

    @property
    def _versioned(self) -> bool:
        """Whether every plugin can tell its runtime's version beforehand."""
        return all(binding.probe.version for binding in self._bindings.values())

    def _open(
        self, form: Model | Package, members: Sequence[_Member], use_cache: bool
    ) -> tuple[Runner, dict[str, Any]]:
        for member in members:
            self._lower(member, use_cache)
        own = [member for member in members if member.label == self._chosen]
        working = [m for m in own if not m.model.signature or m.model.signature.operators != 0]
        if working and all(member.lowering.idle for member in working):
            raise self._refusal(working[0], working[0].lowering.idle)
        if isinstance(form, Model) and self._stays_whole(members[0]):
            runner = self._binding.open(form)
            return runner, {self._chosen: identity(runner)}
        # One deadline can only be kept where every segment is in a worker.
        timeout = self._options["timeout"] if self._binding.route.isolation == "process" else None
        limits = {key: self._options[key] for key in ("give_up_after", "retry_after")}
        if timeout is not None:
            limits["timeout"] = timeout
        hosts = Hosts(self._bindings, isolate=timeout is not None, model=form.name, **limits)
        assembly = Assembly(form.name, hosts)
        plan = assembly.plan
        try:
            if isinstance(form, Package):
                add_package(
                    assembly,
                    form,
                    [member.label for member in members],
                    lambda n, slots: self._add(assembly, members[n], slots),
                )
            else:
                plan.inputs = [assembly.slot(spec) for spec in input_specs(form)]
                plan.outputs = self._add(assembly, members[0], plan.inputs)
            if self._options["timeout"] != timeout and len(plan.steps) > 1:
                raise ConfigError(
                    f"{form.name} runs as {len(plan.steps)} segments, and one timeout over them "
                    "all needs workers. Remove the timeout, or isolation = none."
                )
            for label in self._bindings.keys() - {step.backend for step in plan.steps}:
                hosts.release(label)  # It only unpacked weights.
            return self._finish(PlanRunner(plan, hosts, timeout), members), hosts.identities
        except BaseException:
            plan.close(hosts)
            raise

    def _stays_whole(self, member: _Member) -> bool:
        moves = member.lowering.moves
        return not member.irregular and all(move.backend == member.label for move in moves)

    def _lower(self, member: _Member, use_cache: bool) -> None:
        model, binding, chosen = member.model, member.binding, member.label
        if model.format not in GRAPH_FORMATS:
            if binding.route.options["verify"] != "no":
                runner, verdict = open_verified(binding, model, member.standard)
                runner.close()
                member.lowering = Lowering(finding=verdict)
            return
        pins = [(key, self._label(entry)) for key, entry in self._options["op_backends"]]
        fallbacks = self._fallbacks
        name = findings.key(
            member.standard.key,
            [[b.fingerprint(), b.route.options["verify"] == "no"] for b in self._bindings.values()],
            chosen,
            patience(binding.route.options),
        )
        cache = self._binding.cache
        files = {path for each in self._bindings.values() for path in each.files()}
        entry = findings.read(cache, "plans", name, files) if use_cache else None
        if entry:
            member.lowering, member.remembered = Lowering.from_json(entry[0]), entry[1]
        else:
            member.remembered = None
            start = pinned(member.graph, resolve_pins(member.graph, pins))
            placed = start.backends(member.graph, chosen)
            used = set(placed.values())
            busy = {placed[unit[0]] for unit in passes.working_units(member.graph)}
            idle = ""
            if busy and chosen not in busy and binding.route.device != "cpu":
                idle = (
                    f"op backends leaves {chosen} no operator of {model.name}, so that "
                    "device would compute nothing. Pin fewer, or ask for the CPU."
                )
            member.lowering = start._replace(idle=idle)
            verify = any(self._bindings[label].route.options["verify"] != "no" for label in used)
            if passes.live_units(member.graph) and (fallbacks or verify):
                lowering, seconds, prober = retried(lambda: self._probe(member, start))
                member.lowering = lowering._replace(idle=idle or lowering.idle)
                # A refusal opens nothing, so nothing would show that its runtime had changed.
                refused = member.lowering.refusal or member.lowering.idle
                if self._versioned or not refused:
                    entry = [member.lowering, prober.hosts.identities]
                    files = software.with_links(files | prober.libraries)
                    rests_on = [*files, *member.standard.samples.files]
                    findings.write(cache, "plans", name, entry, seconds, rests_on)
        if member.lowering.refusal:
            raise self._refusal(member, member.lowering.refusal)
        if (finding := member.lowering.finding) and not member.lowering.idle:
            labels = {chosen, *(move.backend for move in member.lowering.moves)}
            strict = any(self._bindings[n].route.options["verify"] == "strict" for n in labels)
            finding.admit(model, chosen, strict)

    def _probe(self, member: _Member, start: Lowering) -> tuple[Lowering, float, Prober]:
        bindings = {member.label: member.binding, **self._bindings}
        with Prober(member.graph, bindings, member.standard) as prober:
            return *lower(prober, start, member.label, self._fallbacks), prober

    def _refusal(self, member: _Member, why: str) -> ModelError:
        reason, *causes = member.cite(why).split("\n  ")
        return ModelError(reason, details=[*causes, *self._notes])

    def _label(self, entry: str) -> str:
        if isinstance(binding := self._entries[entry], InferenceEngineError):
            raise binding
        self._bindings.setdefault(binding.label, binding)
        return binding.label

    @functools.cached_property
    def _fallbacks(self) -> list[str]:
        labels = []
        for entry in self._options["op_fallback"]:
            try:
                labels.append(self._label(entry))
            except BackendUnavailableError as error:
                self._notes.append(f"op fallback passes over {entry}: {error}")
                _log.warning("%s", self._notes[-1])
        return labels

    def _add(self, assembly: Assembly, member: _Member, inputs: Sequence[int]) -> list[int]:
        """Append one model that reads these slots, and return those of its outputs."""
        model, specs = member.model, assembly.plan.specs
        if self._stays_whole(member):
            return assembly.add_model(model, member.label, inputs)
        graph, units = member.graph, passes.live_units(member.graph)
        placed = member.lowering.backends(graph, member.label)
        backends = {index: placed[index] for unit in units for index in unit}
        fold = passes.foldable(graph) if len(set(backends.values())) > 1 else ()
        given = dict(zip(graph.inputs, inputs, strict=True))
        outputs = assembly.add_graph(graph, units, backends, given, graph.outputs, {}, fold)
        assert model.signature is not None
        for slot, spec in zip(outputs, model.signature.outputs, strict=True):
            if slot not in inputs:
                specs[slot] = refine(spec, specs[slot])
        return outputs

    def _finish(self, runner: PlanRunner, members: Sequence[_Member]) -> PlanRunner:
        plan = runner.plan
        plan.moves = [(m.model.name, move) for m in members for move in m.lowering.moves]
        shares = collections.Counter({self._chosen: 0})
        for step in (*plan.folded, *plan.steps):
            shares[step.backend] += len(step.operations)
        infos = [step.runner.info for step in plan.steps if step.backend == self._chosen]
        notes = [note for step in plan.steps for note in step.runner.info.get("notes", ())]
        count = sum(step.backend != EDGE for step in plan.steps)
        summary = f"It runs as a plan of {count} segment{'s' * (count != 1)}"
        if len(+shares) > 1:
            summary += "; operators: " + ", ".join(f"{k} {n}" for k, n in (+shares).items())
        runner.info = {
            "version": next((info.get("version") for info in infos), None),
            "provider": next((info.get("provider") for info in infos), None),
            "shares": dict(+shares),
            "notes": [f"{summary}.", *dict.fromkeys(notes)],
        }
        return runner

    def _explain(self, member: _Member, prefix: str) -> list[str]:
        notes = []
        if member.irregular:
            notes.append(
                f"The graph is rewritten for {member.label}, because it has "
                f"{listing(member.irregular)}."
            )
        groups: dict[tuple[str, str, str], list[Move]] = {}
        for move in member.lowering.moves:
            groups.setdefault((move.backend, move.type, move.why), []).append(move)
        for (backend, type, why), moves in groups.items():
            indices = ranges(sorted(move.index for move in moves))
            text = f"{backend} takes {type} (operator{'s' * (len(moves) > 1)} {indices}), as {why}"
            notes.append(f"{text}: {moves[0].detail}." if moves[0].detail else f"{text}.")
            if moves[0].detail:
                _log.warning("%s: %s", member.model.name, notes[-1])
        if self._options["op_backends"] and not member.lowering.moves:
            notes.append("op backends pins none of its operators.")
        if finding := member.lowering.finding:
            notes.append(member.cite(finding.text))
        return [prefix + note for note in notes]
