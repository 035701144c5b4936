"""The models that the daemon holds: which are shared, and when each is replaced or unloaded."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from inference_engine.config.reader import Config
from inference_engine.config.service import service_settings
from inference_engine.contract import changed_meaning
from inference_engine.errors import InferenceEngineError, InferenceError, ModelError
from inference_engine.inputs.patterns import USUAL_SIZE
from inference_engine.isolation.binding import Binding
from inference_engine.isolation.health import Health
from inference_engine.isolation.sharing import SharedProcess
from inference_engine.models.source import Package, models_of
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.routing.router import Candidate
from inference_engine.service.leases import Client, Copy, Counts, Lease, Recipe
from inference_engine.service.scheduler import Scheduler
from inference_engine.service.watch import files_of_build, stamp
from inference_engine.session.loader import Loader
from inference_engine.session.session import Session
from inference_engine.verification.samples import Samples

if TYPE_CHECKING:
    from inference_engine.service.calls import Call

#: How many models that nobody uses are kept at most, whatever `unload after` says.
MOST_IDLE = 8
#: After this many crashes or hangs of a model, a client is kept apart for this many seconds.
_STRIKES, _TIME_APART = 2, 600.0
_MOST_SUSPECTS = 1024
#: The pause between two looks at a copy that has a problem.
_CHECK_INTERVAL = 1.0

_log = logging.getLogger("inference_engine.service")


class _Loader(Loader):
    """Puts every route on the NPU in one process."""

    def __init__(self, config: Config, npu: SharedProcess) -> None:
        super().__init__(config, serving=True)
        self._npu = npu

    def bind(self, wanted: Request | Candidate) -> Binding:
        binding = super().bind(wanted)
        if binding.route.device == "npu":
            binding.shared = self._npu
        return binding


class Store:
    """Any thread may use it. Its lock is never held while a model loads, runs or closes."""

    def __init__(self, config: Config) -> None:
        self.lock = threading.Lock()
        self.copies: list[Copy] = []
        #: The calls that a worker is busy with, each with what has that worker.
        self.running: dict[Call, Any] = {}
        #: The counts of unloaded copies, for as long as their names are in use.
        self.retired: Counts = defaultdict(Counter)
        #: What `status` should tell besides the models' own problems, by what it concerns.
        self.problems: dict[str, str] = {}
        self.npu, self._npu_scheduler = SharedProcess(), Scheduler()
        #: Whether a copy or a connection has ended since the daemon last collected garbage.
        self.has_garbage = False
        self._loading: dict[Hashable, threading.Event] = {}
        #: The faults of each client and each program, by the key of the model's recipe.
        self._suspects: dict[tuple[Hashable, Client], Health] = {}
        self._closed, self._generation = False, 0
        self.configure(config)

    def configure(self, config: Config, *, afresh: bool = False) -> None:
        """Route by this from now on. What is loaded stays until `renew` moves it.

        With `afresh` it moves even where nothing has changed, as for a runtime that was upgraded.
        """
        self._generation += afresh
        self.loader: Loader = _Loader(config, self.npu)
        self.settings = service_settings(config)

    def scheduler_of(self, copy: Copy) -> Scheduler:
        return self._npu_scheduler if copy.session.route.device == "npu" else copy.scheduler

    def waiting(self, copy: Copy) -> list[Call]:
        queues = [self.scheduler_of(copy), *([copy.pictures.queue] if copy.pictures else [])]
        return [call for queue in queues for call in queue.waiting() if call.copy is copy]

    def open(self, lease: Lease) -> Lease:
        loader = self.loader
        self._route(lease, None)
        if loader is not self.loader:  # The INI changed meanwhile, and that reload has missed it.
            self.renew([lease])
        return lease

    def renew(self, leases: Sequence[Lease]) -> None:
        """Move these users of one copy to what the INI now makes of their requests.

        The new copy is loaded and tried beside the old one, which goes on serving if that fails.
        """
        try:
            for lease in leases:
                with lease.moving:
                    # State cannot move, and an app's sequence must not start again under it.
                    if lease in lease.copy.leases and not lease.copy.is_private:
                        self._route(lease, lease.copy)
                lease.problem = ""
        except InferenceEngineError as error:
            lease.problem = f"It stays on its old route: {error}"
            _log.warning("%s stays on its old route: %s", lease.copy.source.name, error)

    def release(self, lease: Lease, *, keep: bool = False) -> None:
        with lease.moving, self.lock:
            lease.copy.leases.discard(lease)
            lease.copy.is_worth_keeping, lease.copy.used_at = keep, time.monotonic()

    def try_out(self, session: Session, old: Copy | None) -> None:
        """Raise unless it works. It may refuse made-up inputs, where the `old` copy does too."""
        pairs = zip(session.inputs, USUAL_SIZE.shapes(session.inputs), strict=True)
        nbytes = sum(math.prod(shape) * spec.dtype.itemsize for spec, shape in pairs)
        samples = Samples.of(session.source, self.loader.config, session.route.options)
        if nbytes > self.settings.max_request_size and not samples.path:
            return
        try:
            refusal = session.try_out()
            if (
                refusal
                and old
                and session.inputs == old.session.inputs
                and passes_trial(old.session)
            ):
                raise refusal
        except InferenceEngineError as error:
            raise error.reworded(f"Its trial run failed. {error.reason}") from None

    def blame(self, call: Call, error: InferenceEngineError) -> None:
        """Count a crash or a hang against a client. After too many, the copy is left to it."""
        copy = call.copy
        # Before its route is given up, which would be for all.
        strikes = min(_STRIKES, copy.session.route.options["give_up_after"] or _STRIKES)
        with self.lock:
            for suspect in {call.client, call.client.program}:
                key = copy.recipe.key, suspect
                health = self._suspects.pop(key, None) or Health(str(suspect), strikes, _TIME_APART)
                health.failed(error)
                self._suspects[key] = health
            while len(self._suspects) > _MOST_SUSPECTS:
                del self._suspects[next(iter(self._suspects))]
            call.lease.is_suspect = True
            copy.owner = copy.owner or self._owner(copy.recipe, call.lease, call.client)

    def is_misplaced(self, call: Call) -> bool:
        copy = call.copy
        owner = self._owner(copy.recipe, call.lease, call.client)
        return (copy.owner != owner and not copy.is_private) or copy.is_closed

    def relocate(self, call: Call) -> None:
        """Move a call to the copy that its client should have."""
        old, lease = call.copy, call.lease
        owner = self._owner(old.recipe, lease, call.client)
        call.copy = self._replacement(old, lease, owner, call)
        with self.lock:
            old.pins.remove(call)

    def problem_of(self, lease: Lease, client: Client) -> str:
        """Why a call by this client would fail now, if it would."""
        recipe = lease.copy.recipe
        if owner := self._owner(recipe, lease, client):
            with self.lock:
                own = self._find(recipe, owner, lease)
            return own.problem if own else ""
        return lease.copy.problem

    def end_abandoned_runs(self) -> None:
        with self.lock:
            for call, host in list(self.running.items()):
                call.end_if_abandoned(host)

    def recover(self) -> None:
        """No calls may come to a model that is not ready, so it must come back without any."""
        for copy in list(self.copies):
            stranded = [each for each in list(copy.leases) if copy.owner and not each.is_app]
            if (copy.problem or stranded) and copy.check_at <= time.monotonic():
                copy.check_at = math.inf
                in_background(self._check, copy, stranded)

    def sweep(self, everything_idle: bool = False) -> bool:
        """Unload what nobody uses and is not worth keeping. Whether there was any."""
        oldest = time.monotonic() - (self.settings.unload_after or math.inf)
        with self.lock:
            unused = [copy for copy in self.copies if not (copy.leases or copy.pins)]
            idle = [copy for copy in unused if copy.is_worth_keeping and copy.used_at > oldest]
            kept = [] if everything_idle else sorted(idle, key=lambda c: -c.used_at)[:MOST_IDLE]
            gone = [copy for copy in unused if copy not in kept]
            for copy in gone:
                self._retire(copy)
        for copy in gone:
            _close(copy)
            self.has_garbage = True
        return bool(gone)

    def close(self) -> None:
        with self.lock:
            self._closed = True
            copies, self.copies = self.copies, []
        for copy in copies:
            _close(copy)

    def _owner(self, recipe: Recipe, lease: Lease, client: Client) -> Client | None:
        """Whose copy this client should have. None is the shared one."""
        if not self._suspects:
            return None
        if self._is_apart(recipe, client):
            return client
        if not self._is_apart(recipe, client.program):
            return None
        if not lease.is_app:  # Such a client may be a new process for each request.
            return client.program
        return client if lease.is_suspect else None

    def _is_apart(self, recipe: Recipe, client: Client) -> bool:
        health = self._suspects.get((recipe.key, client))
        return health is not None and health.retry_at > time.monotonic()

    def _replacement(self, old: Copy, lease: Lease, owner: Client | None, pin: object) -> Copy:
        """A pinned copy like `old`, for this owner. The lease follows, unless others call on it."""
        try:
            copy = self._acquire(old.recipe, owner, lease, pin, old)
        except InferenceEngineError:
            if old.is_closed:
                raise
            # A new copy fails too, so no client was to blame.
            with self.lock:
                self._suspects = {k: h for k, h in self._suspects.items() if k[0] != old.recipe.key}
                old.owner = None
                old.pins.append(pin)
            return old
        with self.lock:
            if lease in old.leases and (lease.is_app or owner is None):
                old.is_worth_keeping = old.owner is not None  # Its owner may call over HTTP.
                _attach(lease, copy, old)
        return copy

    def _check(self, copy: Copy, stranded: Sequence[Lease]) -> None:
        try:
            for lease in stranded:
                self._replacement(copy, lease, None, self).pins.remove(self)
            if copy.problem:
                copy.session.ready()
                if not copy.is_private:
                    self.try_out(copy.session, None)
                copy.failures_in_a_row, copy.problem = 0, ""
        except InferenceEngineError as error:
            copy.problem = str(error)
        finally:
            copy.check_at = time.monotonic() + _CHECK_INTERVAL

    def _route(self, lease: Lease, old: Copy | None) -> None:
        loader, request = self.loader, lease.request
        routes = _routes(loader, request)
        recipe = self._recipe(loader, lease, routes)
        if old is None:
            lease.is_suspect = self._is_apart(recipe, lease.client.program)
        copy = self._acquire(recipe, self._owner(recipe, lease, lease.client), lease, lease, old)
        try:
            if old and lease.is_app and (change := changed_meaning(old.tensors, copy.tensors)):
                raise ModelError(f"It cannot take over a running session, because {change}.")
            assert request.source is not None
            # The copy's own files, so that they are held once.
            source = copy.source._replace(name=request.source.name, descriptor=lease.descriptor)
            lease.request = request.on(source)
            lease.priority = routes[0].options["service_priority"]
            if recipe.may_use_npu and "timeout" in request.options:
                lease.limit = min(lease.limit, routes[0].options["timeout"] or math.inf)
            with self.lock:
                if old is not None and old is not copy:
                    old.is_worth_keeping = False
                _attach(lease, copy, old)
        finally:
            copy.pins.remove(lease)

    def _recipe(self, loader: Loader, lease: Lease, routes: Sequence[Route]) -> Recipe:
        request = _without(lease.request, "service_priority")
        assert request.source is not None
        # How pictures go in and answers come out is each user's affair, unless samples need it.
        samples = Samples.of(request.source, loader.config, routes[0].options)
        has_samples = lease.descriptor and samples.path
        if not has_samples:
            request = request.on(request.source._replace(descriptor=None))
        if may_use_npu := any(_may_use_npu(loader, route) for route in routes):
            # A run that is ended costs every other app the NPU's worker, so an app's own limit
            # only ends its wait.
            request = _without(request, "timeout", "load_timeout")
        shared = _routes(loader, request)
        key = (
            self._generation,
            _key(loader, request, shared),
            lease.revision if has_samples else None,
        )
        return Recipe(loader, request, key, shared, may_use_npu)

    def _find(self, recipe: Recipe, owner: Client | None, lease: Lease) -> Copy | None:
        for copy in self.copies:
            # HTTP resets a stateful model for each request, so its callers can share one.
            sharable = not (copy.is_private or (copy.session.stateful and lease.is_app))
            if sharable and copy.owner == owner and copy.recipe.key == recipe.key:
                return copy
        return None

    def _acquire(
        self, recipe: Recipe, owner: Client | None, lease: Lease, pin: object, old: Copy | None
    ) -> Copy:
        """A pinned copy. Of several clients that come at once, one loads it for all."""
        key = recipe.key, owner
        while True:
            with self.lock:
                if copy := self._find(recipe, owner, lease):
                    copy.pins.append(pin)
                    return copy
                if (loading := self._loading.get(key)) is None:
                    loading = self._loading[key] = threading.Event()
                    break
            loading.wait()
        try:
            copy = Copy(self._load(recipe), recipe, owner)
            copy.is_private = copy.session.stateful and lease.is_app
            try:
                copy.session.start_batching()
                if old is not None:
                    self.try_out(copy.session, None if old.recipe is recipe else old)
                with self.lock:
                    if self._closed:
                        raise InferenceError("The service is stopping.", transient=True)
                    copy.pins.append(pin)
                    self.copies.append(copy)
            except BaseException:
                copy.session.close()
                raise
        finally:
            with self.lock:
                del self._loading[key]
            loading.set()
        whose = f" for {owner} alone" if owner else ""
        _log.info("Loaded %s%s: %s", copy.source.name, whose, copy.session.route)
        return copy

    def _load(self, recipe: Recipe) -> Session:
        try:
            return recipe.loader.load(recipe.request)
        except InferenceEngineError as error:
            # Models that nobody uses may hold the memory, or the NPU's, that this one needs.
            short = error.transient or (self.npu.workers and isinstance(error, ModelError))
            if not (short and self.sweep(everything_idle=True)):
                raise
        return recipe.loader.load(recipe.request)

    def _retire(self, copy: Copy) -> None:
        self.copies.remove(copy)
        copy.is_closed = True
        for label, counts in copy.counts.items():
            self.retired[label].update(counts)
        names = {lease.name for each in self.copies for lease in each.leases}
        names |= {name for each in self.copies for name, *_ in each.counts}
        for label in [label for label in self.retired if label[0] not in names]:
            del self.retired[label]


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _attach(lease: Lease, copy: Copy, old: Copy | None) -> None:
    if old is not None:
        old.leases.discard(lease)
    copy.leases.add(lease)
    lease.copy = copy


def _close(copy: Copy) -> None:
    if copy.pictures:
        copy.pictures.close()
    with contextlib.suppress(InferenceEngineError):
        copy.session.close()
    _log.info("Unloaded %s from %s.", copy.source.name, copy.session.route.label)


def passes_trial(session: Session) -> bool:
    try:
        return session.try_out() is None
    except InferenceEngineError:
        return False


def _routes(loader: Loader, request: Request) -> list[Route]:
    outcomes = [candidate.outcome for candidate in loader.candidates(request)]
    return [each for each in outcomes if isinstance(each, Route)] or [loader.route(request)]


def _without(request: Request, *keys: str) -> Request:
    return replace(request, options={k: v for k, v in request.options.items() if k not in keys})


def _may_use_npu(loader: Loader, route: Route) -> bool:
    entries = [*route.options["op_fallback"], *(entry for _, entry in route.options["op_backends"])]
    parts = map(Request.parse, entries)
    return route.device == "npu" or any(
        part.device == "npu" or loader.registry.is_npu(part.backend) for part in parts
    )


def _key(loader: Loader, request: Request, routes: Sequence[Route]) -> Hashable:
    """What two requests must have in common to share a copy."""
    assert request.source is not None
    forms = [
        (
            [(model.digest, model.format, model.signature) for model in models_of(form)],
            form[2:] if isinstance(form, Package) else None,
        )
        for form in request.source.forms
    ]
    ignored = {"service_priority": None, "isolation": None}
    ways = [
        (route.plugin, route.label, sorted({**route.options, **ignored}.items()))
        for route in routes
    ]
    compiled = (route.options["compiled"] or () for route in routes)
    builds = [stamp(sorted(files_of_build(paths, loader.registry.formats))) for paths in compiled]
    return repr((forms, ways, builds))
