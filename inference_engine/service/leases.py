"""A loaded copy of a model, and each client's use of one."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from inference_engine import contract
from inference_engine.errors import printable
from inference_engine.models.source import Source
from inference_engine.routing.request import Request
from inference_engine.routing.route import Route
from inference_engine.service.scheduler import Scheduler
from inference_engine.session.loader import Loader
from inference_engine.session.session import Session
from inference_engine.tensors import EntryPoint, Signature

if TYPE_CHECKING:
    from inference_engine.service.pictures import Pictures

#: By `Copy.label_for`. `Call` says what each Counter holds.
Counts = defaultdict[tuple[str, str, bool], Counter[Any]]


class Client(NamedTuple):
    """Who calls: a process on a Unix socket, or an IP address."""

    name: str
    pid: int | None = None
    uid: int | None = None

    @property
    def program(self) -> Client:
        """What it has in common with the next process that its user starts by that name."""
        return Client(self.name, None, self.uid)

    def __str__(self) -> str:
        return self.name if self.pid is None else f"{self.name} (pid {self.pid})"


#: It holds the leases on the models that HTTP serves.
FOLDER = Client("the models folder")


class Recipe(NamedTuple):
    """How to load a copy. Those with equal keys compute the same, so clients may share them."""

    loader: Loader
    request: Request
    key: Hashable
    routes: list[Route]
    may_use_npu: bool


class Copy:
    """One loaded copy of a model."""

    def __init__(self, session: Session, recipe: Recipe, owner: Client | None) -> None:
        assert recipe.request.source is not None
        self.session, self.recipe, self.digest = session, recipe, session.digest
        self.source: Source = recipe.request.source
        #: The client that has it to itself, having crashed or hung the model. None if it is shared.
        self.owner = owner
        #: Whether it holds one app's state, so that nobody else may have it.
        self.is_private = False
        self.is_closed = False
        self.scheduler = Scheduler()
        self.leases: set[Lease] = set()
        #: The calls under way, and the leases on their way in. They keep it loaded.
        self.pins: list[object] = []
        self.used_at = time.monotonic()
        #: Whether it should stay for `unload after` once nobody uses it.
        self.is_worth_keeping = True
        #: Whether its last run ended well, and the next needs no loading unless a worker has died.
        self.is_warm = False
        self.failures_in_a_row = 0
        #: Why a call would fail now, if it would.
        self.problem = ""
        #: When to look whether that has passed. It is infinite during a look.
        self.check_at = 0.0
        self.counts: Counts = defaultdict(Counter)
        #: The session's stats, as far as they are in `counts`.
        self.counted_stats = session.stats
        #: From the first request to /predict.
        self.pictures: Pictures | None = None

    def label_for(self, lease: Lease) -> tuple[str, str, bool]:
        """A call's name and route, and whether it is to the folder's model of that name."""
        served = (each.name for each in self.leases if not each.is_app)
        return lease.name, self.session.route.label, not lease.is_app or lease.name in served

    @cached_property
    def named_tensors(self) -> EntryPoint:
        """The main graph's, by the names that `session.infer` takes and gives."""
        session = self.session
        names = list(session.input_names) or [spec.name for spec in session.inputs]
        if not all(names) or len(set(names)) < len(names):
            names = [f"x{index}" for index in range(len(names))]
        results = contract.output_names(session.outputs, session.output_names)
        return EntryPoint(
            name="",
            inputs=dict(zip(names, session.inputs, strict=True)),
            outputs=dict(zip(results, session.outputs, strict=True)),
        )

    @property
    def tensors(self) -> Signature:
        session = self.session
        return Signature(inputs=session.inputs, outputs=session.outputs, stateful=session.stateful)


class Lease:
    """An app's session, or one revision of a model in the folder. It may move to another copy.

    `limit` is the timeout that an app itself asks for, which can only shorten the route's.
    """

    copy: Copy
    priority: str

    def __init__(
        self,
        request: Request,
        client: Client,
        limit: float = math.inf,
        name: str | None = None,
        revision: str | None = None,
    ) -> None:
        assert request.source is not None
        self.request, self.client, self.limit, self.revision = request, client, limit, revision
        self.name = name or printable(os.path.splitext(request.source.name)[0])
        self.descriptor = request.source.descriptor
        self.is_app = client is not FOLDER
        #: Whether it has caused a fault, or came after others of its program had.
        self.is_suspect = False
        #: Why it could not follow the last change of the INI.
        self.problem = ""
        self.moving = threading.Lock()

    @property
    def timeout(self) -> float:
        return min(self.limit, self.copy.session.route.options["timeout"] or math.inf)
