"""Telling a reply's thinking and tool calls from its answer, by the model's own marks.

Rewards and episodes both read replies here. transformers and vLLM have parsers too, but most tokenizers
bring no `response_template` for the first, the second may be absent, and reward workers import neither.
"""

from .calls import FORMS, HERMES, Call
from .marks import EVERY_FAMILY, Marks, marks_of
from .response_template import by_response_template

__all__ = ["EVERY_FAMILY", "FORMS", "HERMES", "Call", "Marks", "by_response_template", "marks_of"]
