"""The ways in which a function can be called: TRL's, verl's, a built-in reward's and JEPO's split."""

import inspect
import reprlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from common.errors import InputError

from ..user_code.faults import BadCall
from ..user_code.loading import keywords_of
from .results import Result, read_value, read_values
from .sample import Sample

_FORMS = (
    "a reward function takes `completions` (TRL's form: prompts, completions, completion_ids, **columns) "
    "or `solution_str` (verl's form: data_source, solution_str, ground_truth, extra_info)"
)


class Form:
    """A function of one sample."""

    per_sample = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def call(self, samples: list[Sample], result: Result) -> Any:
        return self.function(samples[0])

    def read(self, returned: Any, samples: list[Sample]) -> list[dict[str, Any]]:
        return [read_value(returned)]


class Split(Form):
    """Its value is the chain's length in characters."""

    def call(self, samples: list[Sample], result: Result) -> Any:
        return self.function(samples[0].plain_text)

    def read(self, returned: Any, samples: list[Sample]) -> list[dict[str, Any]]:
        if returned is not None and not (
            isinstance(returned, str) and samples[0].plain_text.startswith(returned)
        ):
            raise BadCall(f"it returned {reprlib.repr(returned)}, not the start of the completion or None")
        return [{"": len(returned) if returned and returned.strip() else None}]


class _ByKeyword(Form):
    def __init__(self, function: Callable[..., Any], args: dict[str, Any], max_steps: int | None) -> None:
        super().__init__(function)
        self.args = args
        self.max_steps = max_steps
        self.names, self.required, self.takes_any = keywords_of(function)
        if unknown := [key for key in args if key not in self.names and not self.takes_any]:
            raise InputError(f"args has '{unknown[0]}', but the function takes only {', '.join(self.names)}")

    def invoke(self, offered: dict[str, Any], sample: Sample, result: Result) -> Any:
        offered = {
            "step": sample.step,
            "mode": sample.mode,
            **offered,
            "trainer_state": SimpleNamespace(global_step=sample.step, max_steps=self.max_steps),
            "log_metric": result.log_metric,
            "log_extra": result.log_extra,
            **self.args,
        }
        if missing := [name for name in self.required if name not in offered]:
            raise BadCall(
                f"it needs '{missing[0]}', which is neither in args nor among the row's columns "
                f"({', '.join({'answer': None, **sample.columns})})"
            )
        return self.function(**{k: v for k, v in offered.items() if self.takes_any or k in self.names})


class Trl(_ByKeyword):
    per_sample = False

    def call(self, samples: list[Sample], result: Result) -> Any:
        first = samples[0]
        # TRL's own rewards read messages only.
        chat = isinstance(first.prompt, list) or str(inspect.getmodule(self.function)).count("'trl.rewards")
        answer_names = ["answer", *(name for name in ("solution", "ground_truth") if name in self.required)]
        offered = {
            **{name: [sample.answer for sample in samples] for name in answer_names},
            **{name: [sample.columns[name] for sample in samples] for name in first.columns},
            **({} if first.turns is None else {"turns": [sample.turns for sample in samples]}),
            "prompts": [sample.prompt for sample in samples],
            "completions": [
                [{"role": "assistant", "content": s.plain_text}] if chat else s.plain_text for s in samples
            ],
            "completion_ids": [sample.token_ids or [] for sample in samples],
        }
        try:
            return self.invoke(offered, first, result)
        except TypeError as error:
            if not chat and "string indices must be integers" in str(error):
                error.add_note(f"{error}: if that is a prompt or completion, set data.chat=true for messages")
            raise

    def read(self, returned: Any, samples: list[Sample]) -> list[dict[str, Any]]:
        return read_values(returned, len(samples))


class Verl(_ByKeyword):
    def call(self, samples: list[Sample], result: Result) -> Any:
        sample = samples[0]
        extra_info = sample.columns.get("extra_info", sample.columns)
        offered = {
            **{name: value for name, value in sample.columns.items() if name in self.required},
            **({"turns": sample.turns} if "turns" in self.names and sample.turns is not None else {}),
            "data_source": sample.columns.get("data_source"),
            "solution_str": sample.plain_text,
            "ground_truth": sample.answer,
            "extra_info": {} if extra_info is None else extra_info,
        }
        return self.invoke(offered, sample, result)


def recognise(function: Callable[..., Any], args: dict[str, Any], max_steps: int | None) -> Form:
    """Tell the form from the signature. A class, or a function of neither form, is a factory for `args`."""
    if inspect.isclass(function) or not _form_of(function):
        try:
            inspect.signature(function).bind(**args)
        except TypeError as error:
            raise InputError(f"{_FORMS}. Nor is this a factory that args can call: {error}") from None
        function, args = function(**args), {}
    form = _form_of(function) if callable(function) else None
    if not form:
        raise InputError(f"{_FORMS}. Called as a factory, this gave {reprlib.repr(function)}")
    return form(function, args, max_steps)


def _form_of(function: Callable[..., Any]) -> type[_ByKeyword] | None:
    names, _, takes_any = keywords_of(function)
    if "solution_str" in names:
        return Verl
    if {"prompts", "completions", "completion_ids"} & set(names):
        return Trl
    if takes_any:
        return Verl if getattr(function, "__name__", "") == "compute_score" else Trl
    return None
