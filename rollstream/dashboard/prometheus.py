"""A run's status as Prometheus metrics. Workers report through the learner, so one target covers all."""

import re
from collections.abc import Iterable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from common.logs import printable
from rollstream.run_status import Status

Samples = Iterable[tuple[dict[str, object], float]]

_PHASES = ("running", "finished", "stopped", "failed", "silent")


def exposition(status: Status | None) -> bytes:
    return generate_latest(_Run(status)) if status else b""


class _Run(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        yield from self._learner()
        yield from self._pipeline()
        yield from self._workers()

    def _family(self, name: str, meaning: str, samples: Samples) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"rollstream_{name}", meaning)
        for labels, value in samples:
            texts = {key: printable(str(text)) for key, text in labels.items()}
            family.add_sample(f"rollstream_{name}", {"run": self._status["name"], **texts}, value)
        return family

    def _learner(self) -> Iterator[Metric]:
        status = self._status
        phases: Samples = (({"phase": phase}, phase == status["phase"]) for phase in _PHASES)
        yield self._family("phase", "1 for the learner's phase.", phases)
        yield self._family("steps_total", "Steps taken.", [({}, status["step"])])
        metrics: Samples = (({"metric": name}, value) for name, value in status["metrics"].items())
        yield self._family("metric", "The latest value of each metric in metrics.jsonl.", metrics)
        warnings: Samples = (({"warning": warning["name"]}, 1) for warning in status["warnings"])
        yield self._family("warning", "1 for each warning that holds now.", warnings)
        problems: Samples = (
            (dict(zip(("kind", "name"), key.split("/", 1), strict=True)), count)
            for key, count in status["problem_counts"].items()
        )
        yield self._family("problems_total", "Reward errors and set-aside messages.", problems)

    def _pipeline(self) -> Iterator[Metric]:
        status, ledger, bottleneck = self._status, self._status["ledger"], self._status["bottleneck"] or {}
        yield self._family("tasks_issued_total", "Tasks issued.", [({}, ledger["issued"])])
        yield self._family("tasks_trained_total", "Tasks trained on.", [({}, ledger["trained"])])
        dropped: Samples = (({"reason": reason}, count) for reason, count in ledger["dropped"].items())
        yield self._family("tasks_dropped_total", "Tasks dropped.", dropped)
        yield self._family("tasks_in_flight", "Tasks issued and not yet ended.", [({}, ledger["in_flight"])])
        yield self._family("groups_ready", "Scored groups that wait for a step.", [({}, status["ready"])])
        depths: Samples = (
            ({"queue": queue, "state": state}, count)
            for queue, depth in status["queues"].items()
            for state, count in depth.items()
        )
        yield self._family("queue_depth", "Entries of each stream, waiting or taken.", depths)
        waiting: Samples = [({}, bottleneck["learner_waiting"])] if bottleneck else []
        yield self._family("learner_waiting_ratio", "The share of time without a batch.", waiting)
        # A silent learner is probably restarting, and generators are slow to start again.
        wanted = bottleneck.get("generators_wanted", max(1, self._count("generator")))
        ended = status["phase"] not in ("running", "silent")
        yield self._family(
            "generators_wanted", "Generators that the run can use.", [({}, 0 if ended else wanted)]
        )

    def _count(self, role: str) -> int:
        return sum(worker["role"] == role for worker in self._status["workers"])

    def _workers(self) -> Iterator[Metric]:
        counts: Samples = (({"role": role}, self._count(role)) for role in ("generator", "reward"))
        yield self._family("workers", "Live workers.", counts)
        workers = [({"role": each["role"], "worker": each["name"]}, each) for each in self._status["workers"]]
        for field, meaning in (("busy", "Groups in hand."), ("version", "The version of its weights.")):
            values = ((labels, each[field]) for labels, each in workers if each[field] is not None)
            yield self._family(f"worker_{field}", meaning, values)
        for key in sorted({key for _, each in workers for key in each["totals"]}):
            totals = ((labels, each["totals"][key]) for labels, each in workers if key in each["totals"])
            name = re.sub(r"\W", "_", re.sub("_s$", "_seconds", key), flags=re.ASCII)
            yield self._family(f"worker_{name}_total", "Since the worker joined.", totals)
