"""Episodes through the real roles and Redis."""

import signal

import pytest

from benchmarks.agents.guessing import guessing_task
from tests.support.pipeline import merged

GAMES = '''
import copy, os, time
from pathlib import Path

class Gated:
    """Each second step waits at the gate. Row 3 fails once, and row 5 always."""

    def reset(self, answer):
        self.answer, self.turn = answer, 0
        if answer == "5":
            raise KeyError("no game 5")

    def step(self, action):
        self.turn += 1
        if self.turn == 2 and Path("gate").exists():
            Path(f"waiting-{os.getpid()}").touch()
            while Path("gate").exists():
                time.sleep(0.05)
        if self.answer == "3" and self.turn == 2:
            try:
                Path("failed").touch(exist_ok=False)
                os._exit(1)
            except FileExistsError:
                pass
        return "on", {"sevens": action.count("7"), "turns": 1}, self.turn == 3

class Doors:
    """Two rooms of four doors. A sign has the number of the one that leads on."""

    def reset(self, seed):
        self.signs = f"{seed % 4}{seed // 4 % 4}"
        return f"sign {self.signs[0]}"

    def valid_actions(self):
        return ["a", "b", "c", "d", "a"]

    def step(self, action):
        if action != "abcd"[int(self.signs[0])]:
            return "wall", 0, True
        self.signs = self.signs[1:]
        return f"sign {self.signs}", 0.5, not self.signs

    def clone(self):
        return copy.copy(self)
'''


def test_grpo_learns_to_heed_the_hints_of_the_guessing_game(pipeline):
    pipeline.settings = merged(
        guessing_task(pipeline.folder / "task", turns=2, steps=40), {"run": {"dir": "run"}}
    )
    pipeline.configure(generator={"engine": "transformers"}).train()
    before, after = (
        pipeline.summary()["evaluation"][when]["eval/test/reward"] for when in ("before", "after")
    )
    print(before, after, [round(line["reward"], 2) for line in pipeline.metrics()])
    assert before < 0.75
    assert after > 0.85  # two guesses that ignore the hint find at most two secrets of three
    assert max(line["sample/staleness_max"] for line in pipeline.metrics()) <= 1


def test_generators_that_end_in_mid_episode_lose_no_task(pipeline):
    folder = pipeline.folder
    (folder / "games.py").write_text(GAMES)
    (folder / "gate").touch()
    pipeline.write_rows("train.jsonl", range(9))
    pipeline.configure(
        run={"worker_timeout_s": 3},
        environment={"use": "games.py:Gated", "max_turn_tokens": 4},
        rewards=[{"use": "rewards.py:sevens"}, {"use": "environment", "parts": {"sevens": 1, "turns": 0.1}}],
        algorithm={"name": "gdpo"},
        sampling={"group_size": 2, "max_new_tokens": 32},
        learner={"steps": None},
    )
    pipeline.reward_worker()
    learner = pipeline.learner()
    for ending in (signal.SIGKILL, signal.SIGTERM):
        generator = pipeline.generator()
        generator.wait_for(lambda: len(list(folder.glob("waiting-*"))) >= 4, "episodes were under way")
        generator.popen.send_signal(ending)
        generator.popen.wait(100)
        for path in folder.glob("waiting-*"):
            path.unlink()
    assert generator.events("task handed back")
    (folder / "gate").unlink()
    pipeline.generator()
    learner.finish()

    ledger = {"issued": 10, "trained": 8, "dropped": {"episodes_failed": 2}, "in_flight": 0}
    assert pipeline.summary()["ledger"] == ledger
    samples = {sample["answer"]: sample for sample in pipeline.samples()}
    assert sorted(samples) == list("01234678")
    assert sorted(episode["ending"] for episode in samples["3"]["episodes"]) == ["done", "failed"]
    assert set(samples["3"]["rewards"]["environment/turns"]) == {3, None}
    assert samples["3"]["advantages"].count(0) >= 1
    assert [turn["observation"] for turn in samples["0"]["episodes"][0]["turns"]] == ["on"] * 3
    assert pipeline.metrics()[-1]["episode_errors/environment"] == 1
    assert "no game 5" in learner.stderr


def test_priorzero_teaches_the_prior_what_the_search_finds_and_resumes_from_the_journal(pipeline):
    (pipeline.folder / "games.py").write_text(GAMES)
    (pipeline.folder / "train.jsonl").write_text('{"prompt": "go"}\n')
    rows = [f'{{"prompt": "go", "seed": {seed}}}\n' for seed in range(16)]
    (pipeline.folder / "test.jsonl").write_text("".join(rows))
    pipeline.settings["rewards"] = []
    pipeline.configure(
        data={"eval": "test.jsonl"},
        environment={"use": "games.py:Doors", "max_episodes": 8},
        algorithm={"name": "priorzero", "max_staleness": 1, "priorzero": {"simulations": 50}},
        sampling={"group_size": 1},
        learner={"steps": 40, "groups_per_step": 8, "checkpoint_every": 4},
        evaluation={"temperature": 0},
    )
    pipeline.reward_worker(), pipeline.generator()
    learner = pipeline.learner()
    learner.wait_for_event("step", 6)
    learner.kill()
    pipeline.learner().finish()

    before, after = (pipeline.summary()["evaluation"][when] for when in ("before", "after"))
    print(
        before["eval/test/reward"],
        after["eval/test/reward"],
        [round(line["priorzero/agreement"], 2) for line in pipeline.metrics()],
    )
    assert before["eval/test/reward"] < 0.5 < 0.9 < after["eval/test/reward"]
    assert after["eval/test/prompts"] == after["eval/test/search/prompts"] == 16
    assert min(after["eval/test/search/reward"], before["eval/test/uniform_search/reward"]) > 0.9
    metrics = pipeline.metrics()
    assert [line["step"] for line in metrics] == list(range(1, 41))
    assert metrics[0]["sampling/sampling_logp_difference/max"] < 1e-3
    assert metrics[0]["priorzero/valid_actions"] == 4
    for line in metrics:
        losses = 0.5 * line["priorzero/supervised_loss"] + 0.3 * line["priorzero/return_loss"]
        assert line["loss"] == pytest.approx(losses, abs=1e-4)
    search = pipeline.samples()[0]["episodes"][0]["turns"][0]["search"]
    assert (sum(each["visits"] for each in search), {each["action"] for each in search}) == (50, set("abcd"))
