"""Adapters that call a function by its signature: TRL's, verl's, a built-in reward's and a chain's split."""

import inspect
import re
import reprlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

from common.errors import InputError
from common.user_code import keywords_of

from ..replies.response_template import by_response_template
from ..user_code.faults import BadCall
from .images import image_arguments, prompts_with_images
from .results import Result, read_value, read_values
from .sample import Sample

Function = Callable[..., Any]
Keywords = dict[str, Any]

_FORMS = (
    "a reward function takes `completions` (TRL's form: prompts, completions, completion_ids, **columns) "
    "or `solution_str` (verl's form: data_source, solution_str, ground_truth, extra_info)"
)
_TAKEN_FOR_MESSAGES = re.compile("string indices must be|'str' object has no attribute 'get'")
_VERLS_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
_SOLUTION_NAMES = ("model_output", "predict_str")  # in those of verl's scorers that it calls by position


class Form:
    """Calls a function and reads what it returns. This base passes one `Sample`, as built-ins take it."""

    per_sample = True
    """One call scores one completion. Otherwise it scores a whole group."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def call(self, samples: list[Sample], result: Result) -> Any:
        return self.function(samples[0])

    def read(self, returned: Any, samples: list[Sample]) -> list[dict[str, Any]]:
        return [read_value(returned)] if self.per_sample else read_values(returned, len(samples))


class Split(Form):
    """Its value is the chain's length in characters."""

    def call(self, samples: list[Sample], result: Result) -> Any:
        return self.function(samples[0].plain_text)

    def read(self, returned: Any, samples: list[Sample]) -> list[dict[str, Any]]:
        is_start = isinstance(returned, str) and samples[0].plain_text.startswith(returned)
        if returned is not None and not is_start:
            raise BadCall(f"it returned {reprlib.repr(returned)}, not the start of the completion or None")
        return [{"": len(returned) if returned and returned.strip() else None}]


class _ByKeyword(Form):
    def __init__(self, function: Function, shown: Function, args: Keywords, run: Keywords) -> None:
        """`shown` has the signature: it is the function itself, or the one that this decorates."""
        super().__init__(function)
        self.args, self.run = args, run
        self.names, self.required, self.takes_any = keywords_of(shown)
        self._decorated = shown is not function
        # With a default such as "strict", `mode` is the function's own option.
        mode = inspect.signature(shown).parameters["mode"].default if "mode" in self.names else None
        self._wants_mode = not isinstance(mode, str) or mode in ("", "train", "eval")
        if unknown := [key for key in args if key not in self.names and not self.takes_any]:
            raise InputError(f"args has '{unknown[0]}', but the function takes only {', '.join(self.names)}")

    def columns(self, sample: Sample) -> dict[str, Any]:
        """The row's columns, plus `answer`. A column of that name wins unless `answer_column` is set."""
        own = {"answer": sample.answer}
        return sample.columns | own if self.run["names_answer"] else own | sample.columns

    def invoke(self, offered: Keywords, sample: Sample, result: Result) -> Any:
        progress = {"global_step": sample.step, "epoch": sample.step * self.run["epochs_per_step"]}
        offered = {
            "step": sample.step,
            **({"mode": sample.mode} if self._wants_mode else {}),
            **offered,
            "trainer_state": SimpleNamespace(**self.run["trainer_state"], **progress),
            "log_metric": result.log_metric,
            "log_extra": result.log_extra,
            **self.args,
        }
        missing = [name for name in self.required if name not in offered]
        if missing and not self._decorated:  # a decorator may supply arguments itself
            raise BadCall(
                f"it needs '{missing[0]}', which is neither in args nor among the row's columns "
                f"({', '.join(self.columns(sample))})"
            )
        return self.function(**{k: v for k, v in offered.items() if self.takes_any or k in self.names})


class Trl(_ByKeyword):
    per_sample = False

    def call(self, samples: list[Sample], result: Result) -> Any:
        first, rows = samples[0], [self.columns(sample) for sample in samples]
        # TRL's own rewards read messages only.
        chat = isinstance(first.prompt, list) or str(inspect.getmodule(self.function)).count("'trl.rewards")
        answer_names = [name for name in ("solution", "ground_truth") if name in self.required]
        offered: Keywords = {
            **{name: [sample.answer for sample in samples] for name in answer_names},
            **({"reply": [_reply(sample) for sample in samples]} if "reply" in self.required else {}),
            **{name: [row[name] for row in rows] for name in rows[0]},
            **({} if first.turns is None else {"turns": [sample.turns for sample in samples]}),
            "prompts": [sample.prompt for sample in samples],
            "completions": [self._messages(s) if chat else s.plain_text for s in samples],
            "completion_ids": [
                s.with_tools["token_ids"] if s.with_tools else s.token_ids or [] for s in samples
            ],
        }
        if first.images is not None and (self.takes_any or {"prompts", "image", "images"} & set(self.names)):
            offered |= image_arguments(samples)
            offered["prompts"] = prompts_with_images(samples, offered["images"])
        try:
            return self.invoke(offered, first, result)
        except (TypeError, AttributeError) as error:
            if not chat and _TAKEN_FOR_MESSAGES.search(str(error)):
                error.add_note(f"{error}: if that is a prompt or completion, set data.chat=true for messages")
            raise

    def _messages(self, sample: Sample) -> Any:
        if sample.with_tools and sample.with_tools["messages"]:
            return sample.with_tools["messages"]
        parsed = sample.raw and by_response_template(self.run["response_template"], *sample.raw)
        return [parsed or {"role": "assistant", "content": sample.plain_text}]


class Verl(_ByKeyword):
    def call(self, samples: list[Sample], result: Result) -> Any:
        offered = self.arguments(samples[0])
        offered |= {name: offered["solution_str"] for name in _SOLUTION_NAMES if name in self.required}
        return self.invoke(offered, samples[0], result)

    def arguments(self, sample: Sample) -> dict[str, Any]:
        extra_info = sample.columns.get("extra_info", sample.columns)
        if isinstance(extra_info, dict | None):
            added = {
                "num_turns": 2 * len(sample.turns) if sample.turns else 2,  # the prompt counts as one
                "rollout_reward_scores": {},
                "experiment_name": self.run["name"],
                "turn_scores": [],
                "tool_rewards": [],
            }
            extra_info = added | (extra_info or {})
        return {
            **({"reply": _reply(sample)} if "reply" in self.required else {}),
            **{name: value for name, value in self.columns(sample).items() if name in self.required},
            **({"turns": sample.turns} if "turns" in self.names and sample.turns is not None else {}),
            **self._images(sample),
            "data_source": sample.columns.get("data_source"),
            "solution_str": sample.with_tools["text"] if sample.with_tools else sample.plain_text,
            "ground_truth": sample.answer,
            "extra_info": extra_info,
        }

    def _images(self, sample: Sample) -> dict[str, Any]:
        wanted = {"image", "images"} & set(self.names) if sample.images is not None else set()
        return {name: image_arguments([sample])[name][0] for name in wanted}


class VerlBatch(Verl):
    per_sample = False

    def call(self, samples: list[Sample], result: Result) -> Any:
        rows = [self.arguments(sample) for sample in samples]
        offered = {name + "s" * (name in _VERLS_NAMES): [row[name] for row in rows] for name in rows[0]}
        return self.invoke(offered, samples[0], result)


def _reply(sample: Sample) -> str:
    return sample.marks.content(sample.whole).strip()


def recognise(function: Function, name: str, args: Keywords, run: Keywords) -> Form:
    """Choose the adapter by the signature. A class, or any other function, is a factory that gets `args`."""
    if inspect.isclass(function) or not _form_of(function, name):
        try:
            inspect.signature(function).bind(**args)
        except TypeError as error:
            raise InputError(f"{_FORMS}. Nor is this a factory that args can call: {error}") from None
        function, args = function(**args), {}
    shown = _verl_function_within(function) or function
    form = _form_of(shown, name) if callable(function) else None
    if not form:
        raise InputError(f"{_FORMS}. Called as a factory, this gave {reprlib.repr(function)}")
    if form is Trl and run["response_template"]:  # import the parser now, outside a call's time limit
        by_response_template(run["response_template"], "", "")
    return form(function, shown, args, run)


def _named_form(function: Function) -> type[_ByKeyword] | None:
    names = set(keywords_of(function)[0])
    if "solution_str" in names:
        return Verl
    if {"prompts", "completions", "completion_ids"} & names:
        return Trl
    if "ground_truth" in names and names & set(_SOLUTION_NAMES):
        return Verl
    return VerlBatch if "solution_strs" in names else None


def _form_of(function: Function, name: str) -> type[_ByKeyword] | None:
    if (form := _named_form(function)) or not keywords_of(function)[2]:
        return form
    return Verl if "compute_score" in (name, getattr(function, "__name__", "")) else Trl


def _verl_function_within(wrapper: Any, depth: int = 5) -> Function | None:
    """A decorator without `functools.wraps` hides the signature, but holds the function that has it.

    Only verl's forms need this: a function that takes any keyword is otherwise called in TRL's.
    """
    if not (depth and callable(wrapper)) or _named_form(wrapper) or not keywords_of(wrapper)[2]:
        return None
    if not any(p.kind is p.VAR_POSITIONAL for p in inspect.signature(wrapper).parameters.values()):
        return None  # it does not just pass on what it gets
    is_function = inspect.isfunction(wrapper)
    held = inspect.getclosurevars(wrapper).nonlocals if is_function else getattr(wrapper, "__dict__", {})
    for inner in held.values():
        if inspect.isfunction(inner) or inspect.isfunction(type(inner).__call__):
            if _named_form(inner) in (Verl, VerlBatch):
                return cast(Function, inner)
            if found := _verl_function_within(inner, depth - 1):
                return found
    return None
