"""The `README.md` of a saved model: its settings and held-out scores, in the form that the hub reads.

It is written to be published. A path is cut to its last name, and free text is left out: prompts, and the
strings among the options that are passed on to a library or to the user's code.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from common.config import Config
from common.config.data import Rows
from common.config.fields import looks_secret
from learner.algorithms import REPORTING
from learner.flow.ledger import Evaluated

_SECTIONS = {"model", "data", "rewards", "environment", "sampling", "algorithm", "learner", "evaluation"}
_SECTIONS |= {"teacher"}
_ALWAYS = {
    "run": {"seed"},
    "sampling": {"group_size", "max_new_tokens", "temperature"},
    "algorithm": {"name", "max_staleness"},
    "learner": {"groups_per_step", "learning_rate", "optimizer"},
}
_FREE_TEXT = re.compile(
    r"(^|\.)(\w*args|\w*options|system_prompt|\w*template|command)(\.|$)|^data\.(.+\.)?tools"
)
_SCORES = re.compile(r"reward|reward_change|rewards/.+/mean|pass@\d+")


@dataclass(frozen=True)
class ModelCard:
    config: Config
    step: int
    evaluations: Mapping[str, Evaluated] = field(default_factory=dict)
    """By label. Those of the starting model and of this step's weights are shown."""

    def write(self, folder: Path, *, is_adapter: bool = False) -> None:
        base, rule = _code(_name(self.config.model.name)), self.config.algorithm.name.upper()
        what = "A LoRA adapter for" if is_adapter else "A fine-tune of"
        branch = ", on from a checkpoint of another run" if self.config.run.branch_from else ""
        rows = [[_code(key), _code(value)] for key, value in sorted(self._settings().items())]
        parts = [
            f"---\n{self._metadata(is_adapter).to_yaml()}\n---",
            f"# {base}, trained with {rule}",
            f"{what} {base}, trained with Rollstream for {self.step:,} steps{branch}.",
            *self._score_tables(),
            "## Settings",
            "As they were at the last step. Any other had its default, or does not bear on what is learned.",
            _table(["Setting", "Value"], rows),
        ]
        (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")

    def _metadata(self, is_adapter: bool) -> ModelCardData:
        config, model = self.config, self.config.model.name
        results = [
            EvalResult("text-generation", _source(config.data.eval[name]), name, key, round(scores[key], 4))
            for name in config.data.eval
            for scores in [self._scores(name, self.step)]
            for key in self._shown(scores)
        ]
        on_hub = [source.path for source in config.data.train if source.path and _is_on_hub(source.path)]
        return ModelCardData(
            base_model=model if _is_on_hub(model) else None,
            datasets=list(dict.fromkeys(on_hub)) or None,
            eval_results=results or None,
            library_name="peft" if is_adapter else "transformers",
            model_name=f"{PurePosixPath(model).name}-{config.algorithm.name}",
            pipeline_tag="image-text-to-text" if config.images.wanted else "text-generation",
            tags=[
                "rollstream",
                *["reinforcement-learning"] * (not config.algorithm.needs.examples),
                config.algorithm.name,
                *["lora"] * is_adapter,
            ],
        )

    def _scores(self, name: str, step: int) -> dict[str, float]:
        found = next((each.metrics for each in self.evaluations.values() if each.step == step), {})
        prefix = f"eval/{name}/"
        return {key.removeprefix(prefix): value for key, value in found.items() if key.startswith(prefix)}

    def _shown(self, scores: dict[str, float]) -> list[str]:
        own = REPORTING[self.config.algorithm.name].held_out
        return [key for key in scores if _SCORES.fullmatch(key) or key in own]

    def _score_tables(self) -> list[str]:
        parts = []
        for name, source in self.config.data.eval.items():
            if after := self._scores(name, self.step):
                before = self._scores(name, 0)
                rows = [[_code(key), _figure(before, key), _figure(after, key)] for key in self._shown(after)]
                title = f"{_code(name)}: {after.get('prompts', 0):,.0f} prompts of {_code(_source(source))}."
                parts += [title, _table(["Score", "Before training", "This model"], rows)]
        return ["## Held-out scores", "In brackets are 95% intervals over prompts.", *parts] if parts else []

    def _settings(self) -> dict[str, Any]:
        config = self.config
        changed = config.model_dump(mode="json", include=_SECTIONS, exclude_defaults=True)
        settings = dict(_flat(changed)) | dict(_flat(config.model_dump(mode="json", include=_ALWAYS)))
        if config.algorithm.needs.search is None and not config.algorithm.needs.examples:
            settings["algorithm.loss"] = config.algorithm.loss_name
        return {key: _public(key, value) for key, value in settings.items() if not key.endswith(".folder")}


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    is_nested = isinstance(value, list) and any(isinstance(each, dict | list) for each in value)
    if isinstance(value, dict) or is_nested:
        for name, inner in enumerate(value) if is_nested else value.items():
            name = _name(str(name))
            yield from _flat(inner, f"{key}.{name}" if key else name)
    else:
        yield key, value


def _public(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_public(key, each) for each in value]
    if _FREE_TEXT.search(key) and (isinstance(value, str) or looks_secret(key.rpartition(".")[2])):
        return "(not shown)"
    if not isinstance(value, str):
        return value
    return PurePosixPath(value).name if key.endswith(".sources") else _name(value)


def _is_on_hub(name: str) -> bool:
    """The settings have made every path absolute."""
    return not name.startswith("/")


def _name(text: str) -> str:
    return PurePosixPath(text).name if text.startswith("/") or "://" in text else text


def _source(source: Rows) -> str:
    if source.verifiers is not None:
        return "verifiers"
    return _name(source.path or f"reasoning-gym/{source.reasoning_gym}")


def _figure(scores: dict[str, float], key: str) -> str:
    interval = f" [{scores[f'{key}/low']:.3f}, {scores[f'{key}/high']:.3f}]" if f"{key}/low" in scores else ""
    return f"{scores[key]:.3f}{interval}" if key in scores else ""


def _code(value: Any) -> str:
    """A code span that no value can leave, nor its table's cell."""
    text = json.dumps(value, ensure_ascii=False)
    text = text[1:-1] if isinstance(value, str) and value else text
    return "`" + text.replace("`", r"\u0060").replace("|", r"\u007c") + "`"


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))
