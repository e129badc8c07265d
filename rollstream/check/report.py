"""`rollstream check`: all that can be known about a run without training. Only an agent's loads weights."""

import asyncio
import contextlib
import json
import sys
from collections import Counter
from functools import partial
from itertools import zip_longest
from statistics import fmean, median_low
from typing import Any

import numpy as np
import torch

from actors.environments.episodes import open_episodes
from actors.environments.pool import EpisodeFailed
from actors.scoring.scorer import Scorer
from actors.weights.scratch import model_folder
from common.config import Config
from common.errors import InputError
from common.logs import printable
from common.messages import Prompt, Task
from learner.algorithms import REPORTING, make_algorithm, parts_of
from learner.data.columns import as_text
from learner.data.held_out import read_held_out
from learner.data.prompts import prompt_limit
from learner.data.source import DataSource
from learner.data.survey import Survey, question_key, survey
from learner.data.training import TrainingData
from learner.own_code.code import load_code
from learner.policy.image_support import settled
from learner.policy.memory_plan.choice import Layout
from learner.policy.memory_plan.machine import read_machine
from learner.policy.model_info import ModelInfo, load_model_info
from learner.policy.optimizer.choice import choose_optimizer
from learner.storage.hub_commits import recorded_commits
from learner.teaching.check import check_teachers
from learner.world_model.files import load_encoder
from rollstream.check.attacks import Attack, Target
from rollstream.check.episode import NOT_PLAYED, play_one
from rollstream.check.memory import estimate_memory, report_plan
from rollstream.check.paths import planned_paths
from rollstream.check.rules import try_rules
from rollstream.check.text import describe
from rollstream.local_settings import local_settings

_NO_ANSWER = "I do not know."
_HELD_OUT_EXAMPLES = 3

Report = dict[str, Any]


def check(config: Config, as_json: bool, paid: bool = False) -> None:
    """Print a report, or raise `InputError` at the first thing that would stop a run."""
    with contextlib.redirect_stdout(sys.stderr):  # the user's own loss may print
        report = examine(config, paid)
    own_sections = report.pop("algorithm_text", {})
    print(json.dumps(report) if as_json else printable(describe(report, own_sections)))


def examine(config: Config, paid: bool = False) -> Report:
    info = load_model_info(config.model, recorded_commits(config))
    code, ranks = load_code(config), config.learner.devices
    make_algorithm(config, info, code)  # refuses settings that do not suit the tokenizer
    if world_model := config.algorithm.needs.world_model:
        load_encoder(world_model.encoder, info.commits)
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    optimizer = choose_optimizer(config, code, info, device, ranks)
    layout = Layout(
        config,
        info,
        read_machine(ranks, config.generator.replicas * config.samples),
        None,
        optimizer.bytes_per_weight,
    )
    plan = report_plan(layout)
    doubts: list[str] = []
    data = TrainingData(config, info, doubts.append)
    of_episode = config.environment is not None
    surveys = [survey(source, of_episode) for source in data.sources]
    held_out = {name: read_held_out(config, info, name, doubts.append) for name in config.data.eval}
    if (config := settled(config, info)).images.wanted:  # the data may have shown that the tower is needed
        layout = Layout(config, info, layout.machine, None, optimizer.bytes_per_weight)
        plan = report_plan(layout)

    check_teachers(config, info)
    examples = [prompt for found in surveys for prompt in found.examples]
    of_sets = [Target(p, name) for name, (some, _) in held_out.items() for p in some[:_HELD_OUT_EXAMPLES]]
    tried = examples + [target.prompt for target in of_sets]
    # No reward and no environment ever sees a supervised example.
    first = [Target(prompt, None) for prompt in examples if not prompt.example] + of_sets
    # In turns, so that every source has had one if the time runs out.
    samples = [[Target(prompt, None) for prompt in found.sample if not prompt.example] for found in surveys]
    targets = [target for turn in zip_longest(*samples, of_sets) for target in turn if target]
    rewards, attack = asyncio.run(_try_rewards(config.for_ready_text, info, first, targets, data.rows, paid))
    lengths = [length for found in surveys for length in found.lengths]
    limit = prompt_limit(config, info)
    questions = {key: origin for found in surveys for key, origin in found.questions.items()}
    played = [prompt for prompt in examples if not (of_episode and prompt.example)]
    plain = played or [target.prompt for target in of_sets]
    shown, episode, added = plain, None, [0]
    if not (plain and config.environment and config.environment.agent_name):
        shown = asyncio.run(_as_shown(config, info, plain))
        added = [len(a.token_ids) - len(b.token_ids) for a, b in zip(shown, plain, strict=True)]
    elif episode := asyncio.run(play_one(config, info, plain[0], paid)):
        ids, images = np.array(episode.pop("first_prompt")), episode.pop("first_images")
        shown = [plain[0].model_copy(update={"token_ids": ids, "images": images})]
    else:
        doubts.append(NOT_PLAYED)
    examined = sum(found.examined for found in surveys)
    rules, of_rules = try_rules(config, code, list(rewards))
    doubts += attack.warnings() + of_rules
    report: Report = {
        "rows": data.rows,
        "examined": examined,
        "sampled": examined < data.rows,
        "skipped": dict(sum((found.skipped for found in surveys), Counter())),
        "duplicates": sum(found.duplicates for found in surveys),
        "prompt_limit": limit,
        "prompt_tokens": _spread(lengths),
        "images": _images(surveys) if config.images.wanted else None,
        "environment_tokens": max(added, default=0),
        "examples": [_example(prompt, info) for prompt in shown],
        "sources": [
            _source(source, found, weight / sum(data.weights))
            for source, found, weight in zip(data.sources, surveys, data.weights, strict=True)
        ],
        "held_out": {name: _held_out(*read, questions, of_episode) for name, read in held_out.items()},
        **{name: None for name, reporting in REPORTING.items() if reporting.check},
        "episode": episode,
        "rewards": rewards,
        "own_rules": rules,
        "attacks": attack.report(),
        "paths": planned_paths(config, info),
        "memory": estimate_memory(layout, max(lengths, default=limit)),
        "memory_plan": plan,
    }
    for name in parts_of(config):
        if check_algorithm := REPORTING[name].check:
            title, lines, facts, warnings = check_algorithm(config, info.tokenizer, tried)
            report |= {name: facts, "algorithm_text": report.get("algorithm_text", {}) | {title: lines}}
            doubts = warnings + doubts
    return {**report, "warnings": _warnings(report, surveys) + doubts + plan["warnings"]}


def _spread(lengths: list[int]) -> dict[str, int]:
    return {"min": min(lengths), "median": median_low(lengths), "max": max(lengths)} if lengths else {}


def _images(surveys: list[Survey]) -> Report:
    tokens = [count for found in surveys for count in found.image_tokens]
    return {
        "count": len(tokens),
        "rows": sum(found.with_images for found in surveys),
        "tokens": _spread(tokens),
    }


def _example(prompt: Prompt, info: ModelInfo) -> Report:
    ids = prompt.token_ids.tolist()
    decode = partial(info.tokenizer.decode, clean_up_tokenization_spaces=False)
    text, start = "", 0
    for image in prompt.images:
        text, start = (
            f"{text}{decode(ids[start : image.start])}[an image, {image.length:,} tokens]",
            image.stop,
        )
    return {
        "origin": prompt.origin,
        "text": text + decode(ids[start:]),
        "token_ids": ids,
        "answer": prompt.answer,
        "reference": prompt.reference,
        "columns": list(prompt.columns),
    }


def _source(source: DataSource, found: Survey, share: float) -> Report:
    return {
        "name": source.table.name,
        "rows": len(source),
        "examined": found.examined,
        "share": share,
        "prompt_column": source.columns.prompt,
        "answer_column": source.columns.answer,
        "reference_column": source.columns.reference,
        "without_answer": found.without_answer,
        "skipped": dict(found.skipped),
        "skipped_examples": found.first_skipped,
    }


def _held_out(
    prompts: list[Prompt], skipped: dict[str, int], questions: dict[bytes, str], of_episode: bool
) -> Report:
    shared = [
        [p.origin, questions[key]] for p in prompts if (key := question_key(p, of_episode)) in questions
    ]
    return {
        "prompts": len(prompts),
        "skipped": skipped,
        "prompt_tokens": _spread([len(prompt.token_ids) for prompt in prompts]),
        "overlap": len(shared),
        "overlap_examples": shared[:3],
    }


async def _as_shown(config: Config, info: ModelInfo, prompts: list[Prompt]) -> list[Prompt]:
    """With the tools and the environment's first observation, if the run has them."""
    if config.environment is None:
        return prompts
    settings = local_settings(config, info, "float32")
    shown = []
    with model_folder(settings.files) as folder:
        async with open_episodes(settings, folder) as episodes:
            assert episodes
            for number, prompt in enumerate(prompts, 1):
                task = Task(id=str(number), prompt=prompt, version=0, **config.sampling.model_dump())
                try:
                    shown.append(await episodes.first_prompt(task))
                except EpisodeFailed as error:
                    raise InputError(f"the environment fails on {prompt.origin}:\n{error}") from None
    return shown


async def _try_rewards(
    config: Config, info: ModelInfo, first: list[Target], targets: list[Target], rows: int, paid: bool
) -> tuple[Report, Attack]:
    """What each reward gives for the first rows' own answers, and the attack on the targets."""
    scorer = Scorer(config, info.files(), rows)
    await scorer.start()
    left_out = [reward.label for reward in config.rewards if reward.is_paid and not paid]
    attack = Attack(config, scorer, left_out)
    values: dict[str, list[float | None]] = {reward.label: [] for reward in config.rewards}
    try:
        for prompt, held_out in first:
            text = as_text(prompt.answer) or prompt.reference or _NO_ANSWER
            scores = await scorer.score_texts(prompt, [text], held_out=held_out, without=left_out)
            if scores.errors:
                error = scores.errors[0]
                raise InputError(
                    f"reward '{error.reward}' fails on {prompt.origin}, given the completion {text!r:.80}:\n"
                    f"{error.traceback.rstrip()}"
                )
            for name, (value,) in scores.rewards.items():
                values.setdefault(name, []).append(value)
        await attack.run(targets)
    finally:
        await scorer.close()
    numbers = {name: [value for value in given if value is not None] for name, given in values.items()}
    means = {name: fmean(given) if given else None for name, given in numbers.items()}
    return {name: {"mean": means[name], "values": given} for name, given in values.items()}, attack


def _warnings(report: Report, surveys: list[Survey]) -> list[str]:
    warnings = []
    if report["prompt_tokens"].get("max", 0) + report["environment_tokens"] > report["prompt_limit"]:
        warnings.append(
            "With the tools and the first observation, the longest prompts are over the limit, so their "
            "episodes would fail. Raise data.max_prompt_tokens."
        )
    for source, found in zip(report["sources"], surveys, strict=True):
        if 10 * found.skipped.total() > found.examined:
            share = found.skipped.total() / found.examined
            warnings.append(f"{share:.0%} of the rows of {source['name']} are skipped.")
        if found.damaged:
            warnings.append(
                f"{len(found.damaged):,} of the rows, such as {found.damaged[0]}, hold control characters or "
                "garbled letters. In JSON, \\boxed must be written \\\\boxed."
            )
    for name, held_out in report["held_out"].items():
        if held_out["overlap"]:
            own, trained = held_out["overlap_examples"][0]
            warnings.append(
                f"The training data has {held_out['overlap']:,} of the prompts of the held-out set '{name}', "
                f"which flatters its score: {own} is {trained}."
            )
    return warnings
