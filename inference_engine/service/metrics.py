"""The text of /metrics, for Prometheus."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from inference_engine.service.calls import BUCKETS
from inference_engine.service.leases import Counts
from inference_engine.service.store import Store
from inference_engine.session.faults import Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_LABELS = ["model", "route"]
_HISTOGRAMS = {
    "waiting": "A call's time in the queue.",
    "running": "A call's time in a worker, be that to decode its picture or to run the model.",
    "latency": "Both together.",
}
_GAUGES = {"queue_depth": "Calls that wait.", "sessions": "Open sessions."}
_COUNTERS = {"turned_away": "Calls that found the queue full, or timed out in it."}
_COUNTERS |= {name: f"session.stats.{name}" for name in Stats._fields}
_Totals = defaultdict[tuple[str, str], Counter[Any]]


class Metrics(Collector):
    """The store's counts as they are now, for the folder's models of these `names`, or for all."""

    def __init__(self, store: Store, names: Collection[str] | None) -> None:
        self._store, self._names = store, names

    def text(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        totals = self._totals()
        for name, text in _HISTOGRAMS.items():
            times = HistogramMetricFamily(f"inference_engine_{name}_seconds", text, labels=_LABELS)
            for label, counts in totals.items():
                calls = itertools.accumulate(counts[name, each] for each in range(len(BUCKETS)))
                buckets = list(zip(map(floatToGoString, BUCKETS), calls, strict=True))
                times.add_metric(label, buckets, counts[name])
            yield times
        for name, text in (_GAUGES | _COUNTERS).items():
            kind = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
            family = kind(f"inference_engine_{name}", text, labels=_LABELS)
            for label, counts in totals.items():
                family.add_metric(label, counts[name])
            yield family

    def _totals(self) -> _Totals:
        store = self._store
        totals: Counts = defaultdict(Counter)
        with store.lock:
            for by_label in (store.retired, *(copy.counts for copy in store.copies)):
                for label, counts in by_label.items():
                    totals[label].update(counts)
            for copy in store.copies:
                for lease in copy.leases:
                    totals[copy.label_for(lease)]["sessions"] += 1
                for call in store.waiting(copy):
                    totals[copy.label_for(call.lease)]["queue_depth"] += 1
        shown: _Totals = defaultdict(Counter)
        for (name, route, is_served), counts in totals.items():
            if self._names is None or (is_served and name in self._names):
                shown[name, route].update(counts)
        return shown
