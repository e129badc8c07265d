"""An episode in which the model scores the valid actions, and a tree search picks one."""

import asyncio
import math
import random
from typing import Any

from common.config.needs import TreeSearch
from common.messages import Completion, Decision, Ending, TokenIds
from common.world_model.view import View

from ..engines.interface import Engine
from ..world_model.searcher import Request, Searcher
from .busy_clock import BusyClock
from .chat import Chat
from .pool import EpisodeProcess
from .running import Interrupted, RunningEpisode
from .search import prior_of

_KEPT_SCORES = 1024


class Planner:
    def __init__(
        self, settings: TreeSearch, temperature: float, engine: Engine, chat: Chat, searcher: Searcher | None
    ) -> None:
        """Without a `searcher`, the search runs in clones, in the episode's own process."""
        self._settings, self._temperature = settings, temperature
        self._engine, self._chat, self._searcher = engine, chat, searcher
        self._scoring = BusyClock()
        self._rng = random.Random()
        self._scores: dict[tuple[object, ...], asyncio.Future[list[Completion]]] = {}

    async def run(self, episode: RunningEpisode, process: EpisodeProcess) -> Ending:
        history: list[str] = []
        while texts := await process.call("valid_actions"):
            prompt = self._prompt(episode, history)
            if episode.turns and len(prompt) > episode.prompt_limit:
                return "token_limit"
            episode.check_length(prompt)
            encoded = {text: self._chat.action(text) for text in texts}
            actions = {text: ids for text, ids in encoded.items() if len(ids) < episode.room}
            if not actions:
                return "token_limit"
            with self._scoring.running():
                scored = await self._score(episode, prompt, list(actions.values()))
            seconds = {"prior": self._scoring.take()}
            scores = [float(each.sampler_logps.mean()) for each in scored] or [-math.inf] * len(actions)
            chosen, decision = await self._decide(episode, process, actions, scores, seconds)
            text = list(actions)[chosen]
            if scored:
                episode.append(scored[chosen], prompt)
            else:
                episode.append_masked(actions[text], prompt)
            more: dict[str, Any] = (
                {"valid_actions": list(actions), "seconds": seconds} if self._searcher else {}
            )
            observation, done = await episode.step(process, text, text, decision=decision, **more)
            if ending := "done" if done else episode.limit_reached():
                return ending
            history.append(f"> {text}\n{observation}")
        return "done"

    def _prompt(self, episode: RunningEpisode, history: list[str]) -> TokenIds:
        """The first observation, which states the goal, and as many of the recent turns as fit."""
        recent = history[-self._settings.history :]
        while True:
            prompt = self._chat.opening(
                episode.task.prompt, "\n".join([episode.observation, *recent]).strip()
            )
            if len(prompt) <= episode.prompt_limit or len(recent) <= 1:
                return prompt
            del recent[0]

    async def _score(
        self, episode: RunningEpisode, prompt: TokenIds, actions: list[TokenIds]
    ) -> list[Completion]:
        """The actions' log-probs, if the task uses the model. Equal prompts share one pass."""
        task = episode.task
        if task.action_choice in ("uniform_search", "random"):
            return []
        # Whatever weights scored it for a task of this version are new enough for any other.
        # All versions of a world model's warm-up have the same language model.
        warm_up = self._settings.world_model.warmup_steps if self._settings.world_model else 0
        version = max(task.version, warm_up)
        key = (task.rewinds, version, prompt.tobytes(), *(action.tobytes() for action in actions))
        if key not in self._scores:
            if len(self._scores) == _KEPT_SCORES:
                del self._scores[next(iter(self._scores))]
            self._scores[key] = asyncio.ensure_future(self._engine.score(prompt, actions))
            self._scores[key].add_done_callback(
                lambda done: (done.cancelled() or done.exception()) and self._scores.pop(key, None)
            )
        scored = await asyncio.shield(self._scores[key])
        if any(each.finish_reason == "abort" for each in scored):
            raise Interrupted
        return [_not_older(each, task.version) for each in scored]

    async def _decide(
        self,
        episode: RunningEpisode,
        process: EpisodeProcess,
        actions: dict[str, TokenIds],
        scores: list[float],
        seconds: dict[str, float],
    ) -> tuple[int, Decision | None]:
        """The index of the chosen action, and in training the search's result for the learner.

        A search in the world model adds its time to `seconds`.
        """
        task, places = episode.task, range(len(actions))
        if task.action_choice in ("prior", "random"):
            return self._rng.choices(places, prior_of(scores, task.temperature))[0], None
        prior = prior_of(scores, self._temperature)
        if self._searcher:
            view = View.of(task.prompt, episode.first_observation, episode.turns)
            view.valid_actions.append(list(actions))
            request = Request(view, prior, explore=not task.held_out, seed=self._rng.getrandbits(64))
            visits, spent = await self._searcher.search(request)
            seconds |= spent
        else:
            visits = await self._search_in_clones(episode, process, dict(zip(actions, prior, strict=True)))
        if task.held_out:
            return max(places, key=lambda i: (visits[i], prior[i], self._rng.random())), None
        (chosen,) = self._rng.choices(places, visits)
        ids = list(actions.values())
        return chosen, Decision(actions=ids, prior=prior, visits=visits, chosen=chosen)

    async def _search_in_clones(
        self, episode: RunningEpisode, process: EpisodeProcess, prior: dict[str, float]
    ) -> list[int]:
        search = self._settings.model_dump(include={"simulations", "rollout_depth", "discount"})
        search["horizon"] = episode.settings.max_turns - len(episode.turns)
        return list(await process.call("search", prior, search, calls=search["simulations"]))


def _not_older(scored: Completion, version: int) -> Completion:
    """Scores from earlier in the warm-up are those of this version too."""
    return scored.model_copy(update={"spans": [(max(own, version), n) for own, n in scored.spans]})
