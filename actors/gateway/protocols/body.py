"""What the protocols share."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from common.images.marks import cleaned, given, is_image_part

from ..exchange import Answer, Ask, Refusal

Json = dict[str, Any]
Memory = dict[str, Any]
"""What a protocol keeps between the requests of one episode."""

_REPLACED = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logprobs", "top_logprobs", "parallel_tool_calls", "reasoning", "reasoning_effort"),
)


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else cleaned(content) if isinstance(content, str) else content
    return "".join(map(part_as_text, content))


def part_as_text(part: Any) -> str:
    if is_image_part(part):
        return given(_image_url(part))
    if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
        kind = part.get("type") if isinstance(part, dict) else part
        raise ValueError(f"only text and images can be sent to a model, and one part is {kind!r:.40}")
    return cleaned(part["text"])


def _image_url(part: Json) -> str:
    """Never a path: as at any server, a request cannot name this machine's files."""
    holder = part.get("image_url") or part.get("source")
    url = holder
    if isinstance(holder, dict):
        url = f"data:;base64,{holder.get('data')}" if holder.get("type") == "base64" else holder.get("url")
    if not (isinstance(url, str) and url.startswith(("data:", "http://", "https://"))):
        raise ValueError("an image must come as base64, a data URL or an http address")
    return url


Text = Annotated[str, BeforeValidator(_text)]
"""Content, which may come as a string or as a list of parts."""
Count = Annotated[int, Field(ge=1)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=200)]],
    Field(max_length=16),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop or []),
]


class Part(BaseModel):
    """Unknown fields are ignored, since clients gain new ones all the time."""

    model_config = ConfigDict(frozen=True)


class Body(Part):
    model_config = ConfigDict(extra="allow")

    model: str = "policy"
    """Any name is accepted, and repeated in the answer."""
    stream: bool | None = False

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            fault = max(error.errors(), key=lambda each: len(each["loc"]))  # of a union, the closest member
            place = ".".join(map(str, fault["loc"])) or "the body"
            raise Refusal(f"{place}: {fault['msg'].removeprefix('Value error, ')}") from None

    @property
    def replaced(self) -> Json:
        extra = self.model_extra or {}
        return {name: extra[name] for name in _REPLACED if extra.get(name) is not None}

    @abstractmethod
    def ask(self, memory: Memory) -> Ask:
        """Raises `Refusal`."""

    @abstractmethod
    def answer(self, answer: Answer, memory: Memory) -> Json: ...

    @abstractmethod
    def events(self, whole: Json) -> Iterator[Json | str]:
        """The result of `answer` as a stream. An event is named after its `type`, if it has one."""

    @staticmethod
    def error(refusal: Refusal) -> Json:
        """OpenAI's form."""
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}}

    @classmethod
    def error_event(cls, refusal: Refusal) -> Json:
        """The error, in a stream that has begun."""
        return cls.error(refusal)


class Function(Part):
    name: str
    description: str | None = None
    parameters: Json | None = None

    @property
    def as_tool(self) -> Json:
        parameters = {"type": "object", "properties": {}, **(self.parameters or {})}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


def wanted_schema(form: Json | None) -> Json | None:
    """The schema in a `response_format`, or in the like of another protocol."""
    if not form or form.get("type") not in ("json_schema", "json_object"):
        return None
    holder = form.get("json_schema", form)
    schema = holder.get("schema") if isinstance(holder, dict) else None
    return schema if isinstance(schema, dict) else {}


def refuse_hosted(kind: str) -> Refusal:
    return Refusal(f"tools: only functions that the agent runs are served, and not {kind!r:.60}")
