"""docs/environments.md, followed as written. A tiny model stands in, for one step."""

from tests.docs.pages import Reader
from tests.support.monitoring import undocumented
from tests.support.pipeline import read_lines


def test_from_nothing_to_an_agent(tmp_path, tiny_model, redis_server):
    reader = Reader(tmp_path, tiny_model).use_redis(redis_server)
    try:
        reader.follow("environments.md", "learner.steps=1", "sampling.group_size=2")
    finally:
        reader.close()
    check, run = reader.processes
    assert "Warnings" not in check.stdout
    assert "Held out: test (2 prompts)" in run.stdout
    (step,) = read_lines(tmp_path / "runs/guess/metrics.jsonl")
    assert step["episodes/failed_ratio"] == 0 and step["episodes/mean_turns"] > 1
    assert undocumented(step, "Metrics") == []
    assert (tmp_path / "runs/guess/model/config.json").exists()
