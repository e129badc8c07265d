"""The page of a group of episodes, in Chromium."""

from playwright.sync_api import expect

from common.agent_record import AgentRecord, Request, Told
from common.messages import Decision, Episode, Turn
from learner.monitoring.episodes import episode_record
from tests.support.browser import start_dashboard, watched_page
from tests.support.models import tiny_tokenizer
from tests.support.monitoring import append_lines

HOSTILE = "<img src=x onerror=alert(1)>"


def test_an_episode_is_shown_turn_by_turn_and_stays_text(browser, project):
    tokenizer = tiny_tokenizer()
    actions = [[*tokenizer.encode(text, add_special_tokens=False), 1] for text in ("look", HOSTILE)]
    decision = Decision(actions=actions, prior=[0.75, 0.25], visits=[1, 24], chosen=1)
    turns = [
        Turn(reply="call", observation="Error: no\x1b", tool_calls=1, tool_failures=1),
        Turn(reply=HOSTILE, observation=HOSTILE, reward=1, parts={HOSTILE: 1}, decision=decision),
    ]
    episodes = [
        Episode(observation="a hall", turns=turns, ending="turn_limit"),
        Episode(observation="", turns=[], ending="failed", error=f"ValueError: {HOSTILE}"),
    ]
    group = {"step": 1, "task_id": "1", "prompt": "Play.", "answer": None, "completions": ["call", ""]}
    group |= {"lengths": [9, 0], "versions": [[0, 1], []], "finish_reasons": ["length", "stop"]}
    group |= {"rewards": {"environment": [1, None]}, "advantages": [0.5, 0]}
    project.run_dir.mkdir()
    group["episodes"] = [episode_record(episode, tokenizer) for episode in episodes]
    append_lines(project.run_dir / "samples.jsonl", [group])
    _, url = start_dashboard(project, "config.yaml")

    with watched_page(browser, f"{url.rstrip('/')}/#samples") as page:
        expect(page.locator(".turn .reply")).to_have_text(["call", HOSTILE])
        told = ["a hall", "Error: no\\x1b", HOSTILE, f"ValueError: {HOSTILE}"]
        expect(page.locator(".observation")).to_have_text(told)
        expect(page.locator(".turn .tag")).to_have_text(["1 call failed", "+1"])
        expect(page.locator(".turn .extra")).to_contain_text(f"{HOSTILE}: 24 visits, prior 0.25")
        footers = ["2 turns · 9 tokens · v0–1turn limit", "0 turns · 0 tokensfailed"]
        expect(page.locator(".completion footer")).to_have_text(footers)


def test_an_agents_episode_is_shown_as_its_conversations_with_their_branches(browser, project):
    shape = [
        (None, "plan", False),
        (0, "left", False),
        (0, HOSTILE, True),
        (1, "on", False),
        (None, "new", True),
    ]
    requests = [Request(follows=f, told=[Told(role="user", text=t)], forked=fork) for f, t, fork in shape]
    agent = AgentRecord(
        requests=requests, has_reward=False, final_reply="so", received=5, retried=0, refused=0
    )
    episode = Episode(
        observation="", turns=[Turn(reply=f"r{n}") for n in range(5)], ending="done", agent=agent
    )
    group = {"step": 1, "task_id": "1", "prompt": "Play.", "answer": None, "completions": ["r4"]}
    group |= {"lengths": [9], "versions": [[1, 0, 1]], "finish_reasons": ["stop"], "advantages": [0]}
    group |= {"rewards": {"math": [1]}, "episodes": [episode_record(episode, None)]}
    project.run_dir.mkdir()
    append_lines(project.run_dir / "samples.jsonl", [group])
    _, url = start_dashboard(project, "config.yaml")

    with watched_page(browser, f"{url.rstrip('/')}/#samples") as page:
        expect(page.locator(".turn .reply")).to_have_text(["r0", "r1", "r3", "r2", "r4"])
        told = [*(f"user: {text}" for text in ("plan", "left", "on", HOSTILE, "new")), "returned: so"]
        expect(page.locator(".observation")).to_have_text(told)
        expect(page.locator(".turns > .branch")).to_have_count(2)
        expect(page.locator(".branch .branch").first.locator(".reply")).to_have_text(["r1", "r3"])
        expect(page.locator(".turn .tag")).to_have_text(["fork", "fork"])
        expect(page.locator(".completion footer")).to_have_text("5 turns · 9 tokens · v0–1")
