"""Settings of the training data and the held-out sets."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from .curriculum import CurriculumConfig
from .fields import HeldOutTemperature, LocationOrName, Options, Section
from .sampling import HeldOutSampling
from .teacher import Teacher

UNNAMED_SET = "test"


class Layout(Section):
    """How a row becomes a prompt. What a source leaves unset, it takes from `data`."""

    prompt_column: str | None = Field(None, min_length=1)
    """The column with the prompt, as text or messages. Default: found by a name such as `question`."""
    answer_column: str | None = Field(None, min_length=1)
    """The column with the right answer, or `a.b` for a nested one. Default: found by its name."""
    reference_column: str | None = Field(None, min_length=1)
    """The reply that JEPO and supervised training learn. Default: the assistant's, or else the answer."""
    image_column: str | None = Field(None, min_length=1)
    """The column with the row's image, or a list of them. Default: `images` or `image`."""
    template: str | None = Field(None, min_length=1)
    """Builds the prompt from several columns: each `{column}` is replaced by the row's value."""
    system_prompt: str | None = None
    """A system message for each prompt that has none of its own."""
    chat: bool | None = None
    """Whether to apply the chat template. Default: if there is one. With `true`, rewards get messages."""
    continue_final_message: bool | None = None
    """Whether the model continues a final assistant turn. Default: if it ends in a tag like `<think>`."""
    tools: list[dict[str, Any]] | None = None
    """JSON schemas of tools, for the chat template. A row's own `tools` column overrides them."""
    chat_template_options: Options | None = None
    """Further variables of the chat template, such as `enable_thinking`."""

    @model_validator(mode="after")
    def _one_kind_of_prompt(self) -> Self:
        if self.template and self.prompt_column:
            raise ValueError("set template or prompt_column, not both: a template names its own columns")
        return self


class Rows(Layout):
    """Where rows come from."""

    refused: ClassVar[dict[str, str]] = dict.fromkeys(
        ("rewards", "reward", "reward_funcs"),
        "list the reward under the top-level 'rewards', and name this source in its 'sources'",
    )

    path: LocationOrName | None = Field(None, min_length=1)
    """A file, a glob, a folder of data files, a `datasets` folder or a hub id."""
    split: str | None = None
    """The split of a folder or hub dataset. Default: `train`, or `test` or `validation` if held out."""
    subset: str | None = None
    """The subset (configuration) of a `datasets` folder or hub dataset, such as `main`."""
    reasoning_gym: str | None = None
    """The name of a reasoning-gym task that generates the rows, in place of `path`."""
    verifiers: Options | None = None
    """Tasks of `environment.verifiers`, in place of `path`: `{}` is all, or select as in `{skip: 100}`."""
    size: int | None = Field(None, ge=1, le=2**30)
    """How many reasoning-gym rows to generate. Default: 10,000, and 200 for a held-out set."""
    options: Options = Field(default_factory=dict)
    """Settings of the reasoning-gym task, or of the `verifiers` taskset."""
    teacher: Teacher | None = None
    """The teacher of these rows, in place of the one that the section `teacher` names."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.verifiers is not None:
            if self.path or self.reasoning_gym or self.split or self.subset or self.size:
                raise ValueError(
                    "beside `verifiers`, a source takes only its taskset's settings, in `options`"
                )
            return self
        if (self.path is None) == (self.reasoning_gym is None):
            raise ValueError("give either a path or a reasoning_gym task")
        if self.path and (self.size or self.options):
            raise ValueError("size and options belong to a reasoning_gym task, not to a path")
        if self.reasoning_gym and (self.split or self.subset):
            raise ValueError("split and subset belong to a path, not to a reasoning_gym task")
        if {"seed", "size"} & set(self.options):
            raise ValueError("options takes no seed or size: set run.seed, or size beside options")
        return self


class Source(Rows):
    weight: float | None = Field(None, gt=0, le=1e9)
    """How often this source is sampled, relative to the others. Default: in proportion to its rows."""
    supervised: bool = False
    """Train on these rows' own replies, as `sft` does, beside the sampled prompts of the other sources."""


class HeldOutSet(HeldOutSampling, Rows):
    group_size: int | None = Field(None, ge=1, le=1024)
    """Completions per prompt. Default: `evaluation.group_size`."""
    temperature: HeldOutTemperature | None = None
    """0 is greedy; otherwise from 0.01 to 2. Default: `evaluation.temperature`."""
    max_new_tokens: int | None = Field(None, ge=1, le=262_144)
    """The longest completion, in tokens. Default: `sampling.max_new_tokens`."""
    max_prompts: int | None = Field(None, ge=1)
    """A larger set is cut to a seeded sample of this size. Default: `evaluation.max_prompts`."""


def _mapping(source: Any) -> Any:
    return {"path": source} if isinstance(source, str | Path) else source


def as_sources(value: Any) -> Any:
    """The long form of `data.train`."""
    if value is None:
        return []
    return [_mapping(source) for source in (value if isinstance(value, list | tuple) else [value])]


def as_held_out_sets(value: Any) -> Any:
    """The long form of `data.eval`. Several sets in a list are named after their files."""
    if isinstance(value, dict) and not set(value) & set(HeldOutSet.model_fields):
        return {name: _mapping(held_out) for name, held_out in value.items()}
    sets = as_sources(value)
    if len(sets) == 1:
        return {UNNAMED_SET: sets[0]}
    named: dict[str, Any] = {}
    for held_out in sets:
        fields = held_out if isinstance(held_out, dict) else {}
        name = Path(str(fields.get("path") or fields.get("reasoning_gym") or "")).name.partition(".")[0]
        if not name or name in named:
            raise ValueError("these sets need names: write them as {easy: a.jsonl, hard: b.jsonl}")
        named[name] = held_out
    return named


class DataConfig(Layout):
    refused: ClassVar[dict[str, str]] = {
        "truncation": "a cut prompt asks another question; longer prompts are skipped and counted"
    }

    train: Annotated[list[Source], BeforeValidator(as_sources)] = Field(default_factory=list)
    """The training data: one source, or a list to mix."""
    eval: Annotated[dict[str, HeldOutSet], BeforeValidator(as_held_out_sets)] = Field(default_factory=dict)
    """One held-out set, or several by name."""
    max_prompt_tokens: int = Field(1024, ge=1)
    """Longer prompts are skipped and counted."""
    shuffle: bool = True
    """Shuffle the rows anew for each epoch, by `run.seed`. `false` keeps the files' order."""
    epochs: Annotated[int, Field(ge=1)] | Literal["auto"] | None = "auto"
    """Passes over the data; `null` is unlimited. `auto` is as many as `learner.steps` needs, or else one."""
    curriculum: CurriculumConfig | None = None
    """Spend the sampling on prompts whose groups still differ in reward. `{}` turns it on."""
    submitted: bool = False
    """Accept prompts from `rollstream submit`. They are used before those from files."""
    max_submitted: int = Field(10_000, ge=1)
    """The most submitted prompts that may wait in the queue."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.train) > 1 and len({source.weight is None for source in self.train}) > 1:
            raise ValueError("give every source in train a weight, or none")
        if clash := set(self.eval) & set(HeldOutSet.model_fields):
            raise ValueError(
                f"a held-out set cannot be called '{clash.pop()}', which is the name of a setting"
            )
        return self

    def layout(self, source: Layout | None = None) -> Layout:
        """A source's layout, filled up from this section's."""
        shared = {key: getattr(self, key) for key in Layout.model_fields}
        own = {key: value for key in shared if (value := getattr(source, key, None)) is not None}
        if "template" in own or "prompt_column" in own:
            shared.update(template=None, prompt_column=None)
        return Layout(**{**shared, **own})
