import pytest

import rollstream


def test_accepted_prompts_outlive_the_learner_and_redis(pipeline, redis_server):
    pipeline.configure(
        data={"train": [], "submitted": True, "max_submitted": 6},
        algorithm={"max_staleness": 0},
        learner={"steps": 3},
    )
    learner = pipeline.learner()
    learner.wait_for(lambda: "rollstream submit" in learner.stderr, "it said why it waits")

    def submit(numbers, wait_s=60):
        return rollstream.submit(
            [{"prompt": f"{n}=", "answer": str(n)} for n in numbers],
            redis_url=redis_server.url,
            wait_s=wait_s,
        )

    pipeline.write_rows("more.jsonl", range(4))
    assert pipeline.start("submit", "more.jsonl").finish().stdout == "Accepted 4 prompts.\n"
    assert submit(range(4, 10)) == 6
    with pytest.raises(rollstream.QueueFull, match="queue is full"):
        submit([99], wait_s=0)
    learner.kill()
    redis_server.client.flushall()

    pipeline.reward_worker(), pipeline.generator()
    learner = pipeline.learner("learner.steps=4")
    learner.wait_for_event("step", 3)
    with pytest.raises(rollstream.InputError, match=r"prompt 2.*No prompt was accepted"):
        rollstream.submit(["1=", "1" * 100], redis_url=redis_server.url)
    submit([10])
    learner.finish()
    assert sorted(int(sample["answer"]) for sample in pipeline.samples()) == list(range(11))


def test_an_absent_or_closed_run_says_so(pipeline, redis_server):
    with pytest.raises(rollstream.RunError, match="No run called 'default' is live"):
        rollstream.submit(["1="], redis_url=redis_server.url, wait_s=0)
    pipeline.learner()
    with pytest.raises(rollstream.InputError, match=r"data\.submitted=true"):
        rollstream.submit(["1="], redis_url=redis_server.url, wait_s=120)
