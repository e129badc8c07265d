"""A run's status as Prometheus metrics. Workers report through the learner, so one target covers all."""

import re
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from common.logs import printable
from rollstream.run_status import Status

Sample = tuple[str, str, float, dict[str, str]]
"""A metric's name, its help text, its value and its labels. A name that ends in `_total` is a counter."""


def exposition(status: Status | None) -> bytes:
    if not status:
        return b""
    families: dict[str, Metric] = {}
    for name, meaning, value, labels in (*_of_learner(status), *_of_workers(status)):
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = families.setdefault(name, kind(f"rollstream_{name}", meaning))
        texts = {key: printable(text) for key, text in labels.items()}
        family.add_sample(f"rollstream_{name}", {"run": status["name"], **texts}, value)
    return generate_latest(SimpleNamespace(collect=families.values))


def _of_learner(status: Status) -> Iterator[Sample]:
    for phase in ("running", "finished", "stopped", "failed", "silent"):
        yield "phase", "1 for the learner's phase.", phase == status["phase"], {"phase": phase}
    yield "steps_total", "Steps taken.", status["step"], {}
    for name, value in status["metrics"].items():
        yield "metric", "The latest value of each metric in metrics.jsonl.", value, {"metric": name}
    for warning in status["warnings"]:
        yield "warning", "1 for each warning that holds now.", 1, {"warning": warning["name"]}
    for key, count in status["problem_counts"].items():
        kind, name = key.split("/", 1)
        yield "problems_total", "Reward errors and set-aside messages.", count, {"kind": kind, "name": name}

    ledger = status["ledger"]
    yield "tasks_issued_total", "Tasks issued.", ledger["issued"], {}
    yield "tasks_trained_total", "Tasks trained on.", ledger["trained"], {}
    for reason, count in ledger["dropped"].items():
        yield "tasks_dropped_total", "Tasks dropped.", count, {"reason": reason}
    yield "tasks_in_flight", "Tasks issued and not yet ended.", ledger["in_flight"], {}
    yield "groups_ready", "Scored groups that wait for a step.", status["ready"], {}
    for queue, depth in status["queues"].items():
        for state, count in depth.items():
            labels = {"queue": queue, "state": state}
            yield "queue_depth", "Entries of each stream, waiting or taken.", count, labels
    if bottleneck := status["bottleneck"]:
        yield "learner_waiting_ratio", "The share of time without a batch.", bottleneck["learner_waiting"], {}


def _of_workers(status: Status) -> Iterator[Sample]:
    live = Counter(worker["role"] for worker in status["workers"])
    # A silent learner is probably restarting, and generators are slow to start again.
    wanted = (status["bottleneck"] or {}).get("generators_wanted", max(1, live["generator"]))
    ended = status["phase"] not in ("running", "silent") or status.get("roles") == []
    yield "generators_wanted", "Generators that the run can use.", 0 if ended else wanted, {}
    for role in ("generator", "reward", *["teacher"] * ("teacher" in status.get("roles", ()))):
        yield "workers", "Live workers.", live[role], {"role": role}
    for worker in status["workers"]:
        labels = {"role": worker["role"], "worker": worker["name"]}
        for field, meaning in (("busy", "Groups in hand."), ("version", "The version of its weights.")):
            if worker[field] is not None:
                yield f"worker_{field}", meaning, worker[field], labels
        for key, total in worker["totals"].items():
            name = re.sub(r"\W", "_", re.sub("_s$", "_seconds", key), flags=re.ASCII)
            yield f"worker_{name}_total", "Since the worker joined.", total, labels
