"""One epoch under faults, and the audit of what it left."""

from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

from tests.support.pipeline import Project

from .cluster import GROUPS_PER_STEP, Cluster
from .faults import STORE_FAULTS, Fault, back_up_redis

_STEPS_PER_FAULT = 4
_QUIET_STEPS = 12


def run_trial(
    folder: Path, model: Path, faults: dict[str, Fault], rounds: int, seed: int, say: Any = print
) -> dict[str, Any]:
    """Each round injects every fault once, in a seeded order. Faults of the store bring `weights.url`."""
    dice = Random(seed)
    names = [name for _ in range(rounds) for name in dice.sample(list(faults), len(faults))]
    steps = _STEPS_PER_FAULT * (len(names) + 1) + _QUIET_STEPS
    cluster = Cluster(folder, model, steps, "store" if faults.keys() & STORE_FAULTS else None)
    try:
        cluster.wait_until_all_are_ready()
        for number, name in enumerate(names):
            # The fault comes just after the learner has begun a burst of steps, when every role is busy.
            began = _STEPS_PER_FAULT * number
            cluster.allow(began + _STEPS_PER_FAULT)
            cluster.wait(lambda began=began: cluster.step > began, f"step {began + 1}")
            if number == 0:
                back_up_redis(cluster)
            say(f"{number + 1}/{len(names)} after step {cluster.step}: {name}")
            faults[name](cluster, dice)
        cluster.allow(steps - 2)
        cluster.wait(lambda: cluster.step >= steps - 2 - _QUIET_STEPS // 2, "the quiet steps")
        cluster.wait(lambda: not list(folder.glob("trap-*")), "the last traps to spring")
        cluster.wait_until_all_are_ready()
        cluster.allow(2 * steps)
        for process in cluster.live:
            process.finish()
        digests = [
            generator.events("the run is finished")[0]["digest"] for generator in cluster.of("generator")
        ]
        assert set(digests) == {cluster.live[0].events("finished")[0]["digest"]}, (
            "a generator's weights differ"
        )
        return {"faults": len(names), **_audit(cluster.project, steps * GROUPS_PER_STEP)}
    finally:
        cluster.close()


def _audit(project: Project, prompts: int) -> dict[str, Any]:
    summary, samples = project.summary(), project.samples()
    ledger, dropped = summary["ledger"], sum(summary["ledger"]["dropped"].values())
    events = [event for process in project.processes for event in process.events()]
    taken, sampled, scored = (
        Counter(event["task_id"] for event in events if event["event"] == name)
        for name in ("task taken", "task sampled", "task scored")
    )
    trained = Counter(sample["task_id"] for sample in samples)
    rows = Counter(int(sample["answer"]) for sample in samples)

    assert summary["finished"] and ledger["in_flight"] == 0
    issued = {str(number + 1) for number in range(ledger["issued"])}
    assert set(taken) <= issued and len(issued - set(taken)) <= dropped, "workers saw other ids"
    assert set(trained) <= set(sampled) & set(scored), "a trained task was never sampled or scored"
    assert ledger["trained"] == len(trained) == len(samples), "a task was trained twice"
    assert ledger["issued"] == len(trained) + dropped, "a task is neither trained nor counted"
    assert set(rows) <= set(range(prompts)) and max(rows.values()) == 1, "a prompt was trained twice"
    assert len(rows) == prompts, "a prompt was not trained"
    assert dropped < 0.02 * prompts, f"too many drops: {ledger['dropped']}"
    metrics = project.metrics()
    assert [line["step"] for line in metrics] == list(range(1, summary["steps"] + 1)), (
        "steps are not once each"
    )
    assert max(line["sample/staleness_max"] for line in metrics) <= 2, "a group was too stale"
    return {
        "processes": len(project.processes),
        "steps": summary["steps"],
        "prompts": prompts,
        "prompts trained once": len(rows),
        "ledger": ledger,
        "groups sampled more than once": sum(count > 1 for count in sampled.values()),
    }
