"""The curriculum beside the other features, in real runs."""

import pytest

from learner.rewind.folder import latest_ledger
from learner.storage.journal import Journal
from tests.support.models import DIGITS_AND_LETTERS, make_tiny_model
from tests.support.pairs import FAMILY, Run, check_evaluation, check_sampling, configure, train

RUNS = [
    Run("gdpo", "vllm", lora=True, turns=True, evaluation=True, dynamic=True, kill=True),
    Run("jepo", ranks="fsdp", dynamic=True, submitted=True, rewind=True),
]
ROWS = 6


@pytest.mark.parametrize(
    "run", [pytest.param(run, marks=[pytest.mark.vllm] * (run.engine == "vllm")) for run in RUNS], ids=str
)
def test_features_work_together(pipeline, run):
    base = {"chat": False, "alphabet": DIGITS_AND_LETTERS} if run.algorithm == "jepo" else {}
    model = make_tiny_model(pipeline.folder / "model", FAMILY[run.algorithm], **base)
    configure(pipeline, run).configure(model={"name": str(model)}, data={"curriculum": {}})
    pipeline.configure(evaluation={"correct_reward": "by_row"})
    rows = pipeline.folder / "train.jsonl"
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:ROWS]))

    train(pipeline, run)
    check_sampling(pipeline, run)
    check_evaluation(pipeline, run)
    pools, last = latest_ledger(Journal(pipeline.run_dir / "journal")).pools, pipeline.metrics()[-1]
    # Where nothing was earned, the hybrid has JEPO's signal.
    expected = ["active", "active" if run.algorithm == "jepo" else "hard", "easy"] * 2
    if run.submitted:  # they fill three of the four steps
        expected[4:] = ["new", "new"]
    assert [pools.mark(row).pool for row in range(ROWS)] == expected
    assert all(
        last[f"curriculum/{pool}"] == expected.count(pool) for pool in ("new", "active", "easy", "hard")
    )


def test_priorzero_is_refused(pipeline):
    configure(pipeline, Run("priorzero", turns=True)).configure(data={"curriculum": {}})
    assert "priorzero learns from those as well" in pipeline.learner().finish(2).stderr
