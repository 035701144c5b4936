"""The text of /metrics, for Prometheus."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from inference_engine.service.leases import BUCKETS
from inference_engine.service.store import Store
from inference_engine.session.faults import Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_LABELS = ["model", "route"]


class Metrics(Collector):
    """It reads the store's own counts when asked, so a call pays nothing for it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        store = self._store
        waiting, sessions = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        with store.lock:
            totals = dict(store.retired)
            for model in store.models:
                model.add_counts(totals)
                waiting[model.label] += store.scheduler_of(model).waiting(model)
                sessions[model.label] += len(model.leases)

        latency = HistogramMetricFamily(
            "inference_engine_latency_seconds", "A call's time, waiting included.", labels=_LABELS
        )
        depth = GaugeMetricFamily(
            "inference_engine_queue_depth", "Calls that wait.", labels=_LABELS
        )
        users = GaugeMetricFamily("inference_engine_sessions", "Open sessions.", labels=_LABELS)
        helps = {"turned_away": "Calls that found the queue full, or timed out in it."}
        helps |= {name: f"session.stats.{name}" for name in Stats._fields}
        stats = [
            CounterMetricFamily(f"inference_engine_{name}", text, labels=_LABELS)
            for name, text in helps.items()
        ]
        for label, (seconds, *counts) in totals.items():
            buckets = zip(map(floatToGoString, BUCKETS), itertools.accumulate(counts), strict=False)
            latency.add_metric(label, list(buckets), seconds)
            depth.add_metric(label, waiting[label])
            users.add_metric(label, sessions[label])
            for family, count in zip(stats, counts[len(BUCKETS) :], strict=True):
                family.add_metric(label, count)
        yield from (latency, depth, users, *stats)
