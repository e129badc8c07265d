def test_before_and_after_use_exactly_the_first_and_last_version(pipeline):
    sets = {
        "greedy": {"path": "test.jsonl", "temperature": 0},
        "sampled": {"path": "test.jsonl", "group_size": 4},
    }
    pipeline.configure(data={"eval": sets}, evaluation={"every": 4}, learner={"steps": 30}).train()
    summary, metrics = pipeline.summary(), pipeline.metrics()
    for label, version, line in (("before", 0, metrics[0]), ("after", 30, metrics[-1])):
        for name in sets:
            result = summary["evaluation"][label]
            assert result[f"eval/{name}/version_min"] == result[f"eval/{name}/version_max"] == version
            assert result[f"eval/{name}/reward"] == line[f"eval/{name}/reward"]
    assert summary["evaluation"]["after"]["eval/sampled/reward_change/low"] > 0
    assert summary["ledger"]["issued"] == 120, "evaluation is outside the ledger"
    between = [m for m in metrics if m.get("eval/sampled/step") == 4]
    assert 4 <= between[0]["eval/sampled/version_min"] <= between[0]["eval/sampled/version_max"]


def test_the_learner_does_not_wait_for_an_evaluation_in_between(pipeline):
    pipeline.configure(
        data={"eval": "test.jsonl"},
        rewards=[{"use": "rewards.py:held"}],
        evaluation={"every": 2},
        learner={"steps": 12},
    )
    hold = pipeline.folder / "hold-1000"
    pipeline.reward_worker(), pipeline.generator()
    sabotage = "from learner.evaluator import Evaluator as E; first = E.before_training\n"
    sabotage += f"E.before_training = lambda self: (first(self), open({str(hold)!r}, 'w'))[0]"
    learner = pipeline.learner(sabotage=sabotage)
    learner.wait_for_event("step", 12)
    assert [event["step"] for event in learner.events("evaluated")] == [0]
    hold.unlink()
    assert [event["step"] for event in learner.finish().events("evaluated")] == [0, 2, 12]
