"""The metrics and logged samples of episodes."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, get_args

from common.config import Config
from common.messages import Ending, Episode, Scored, Turn

_SHOWN_ACTIONS = 5


def episodes_of(groups: Sequence[Scored]) -> list[Episode]:
    return [c.episode for scored in groups for c in scored.group.completions if c.episode]


def episode_metrics(groups: Sequence[Scored], config: Config) -> dict[str, float]:
    if not (episodes := episodes_of(groups)):
        return {}
    metrics = {f"episodes/{end}_ratio": fmean(e.ending == end for e in episodes) for end in get_args(Ending)}
    metrics["episodes/mean_turns"] = fmean(len(episode.turns) for episode in episodes)
    turns = [turn for episode in episodes for turn in episode.turns]
    calls = sum(turn.tool_calls for turn in turns)
    if config.environment and config.environment.tools:
        metrics["tools/call_frequency"] = calls / len(episodes)
    if agents := [episode.agent for episode in episodes if episode.agent]:
        replies, received = [r for agent in agents for r in agent.requests], sum(a.received for a in agents)
        metrics["agent/forked_ratio"] = sum(reply.forked for reply in replies) / max(len(replies), 1)
        metrics["agent/retried_ratio"] = sum(agent.retried for agent in agents) / max(received, 1)
        metrics["agent/refused_ratio"] = sum(agent.refused for agent in agents) / max(received, 1)
        metrics["agent/tool_calls"] = calls / len(episodes)
    elif calls:
        metrics["tools/failure_frequency"] = sum(turn.tool_failures for turn in turns) / calls
    return metrics


def episode_record(episode: Episode, tokenizer: Any) -> dict[str, Any]:
    """For `samples.jsonl`."""
    record = episode.model_dump(include={"observation", "ending", "error"})
    turns = [_turn_record(turn, tokenizer) for turn in episode.turns]
    if agent := episode.agent:
        record |= agent.model_dump(include={"final_reply", "limit"})
        turns = [turn | request.model_dump() for turn, request in zip(turns, agent.requests, strict=False)]
    return record | {"turns": turns}


def _turn_record(turn: Turn, tokenizer: Any) -> dict[str, Any]:
    record = turn.model_dump(include={"reply", "observation", "reward"})
    record |= turn.model_dump(include={"parts", "tool_calls", "tool_failures"}, exclude_defaults=True)
    if decision := turn.decision:
        places = sorted(range(len(decision.actions)), key=lambda i: -decision.visits[i])
        record["search"] = [
            {
                "action": tokenizer.decode(decision.actions[i][:-1].tolist()),
                "prior": decision.prior[i],
                "visits": decision.visits[i],
            }
            for i in places[:_SHOWN_ACTIONS]
        ]
    return record
