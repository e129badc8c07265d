"""Byte-level tokenizers with the chat templates of real models, which TRL's package carries."""

import json
import re
from pathlib import Path

import trl

from actors.scoring.text import TextCodec
from tests.support.models import tiny_tokenizer

THOUGHT = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "maybe 4")

_STOPS = {
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "llama3": ["<|eot_id|>"],
    "mistral": ["</s>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "muse": ["<|eot|>"],
    "inkling": ["<|content_model_end_sampling|>"],
}
_MARK = r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_key|arg_value)>'


def family_tokenizer(name):
    """With every mark of the template as a special token, which is the hardest case. Also its stop ids."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    stops = next((stops for start, stops in _STOPS.items() if name.startswith(start)), ["<|im_end|>"])
    marks = sorted({*stops, *re.findall(_MARK, tokenizer.chat_template)})
    tokenizer.add_special_tokens({"extra_special_tokens": marks})
    return tokenizer, tokenizer.convert_tokens_to_ids(stops)


def files_of(tokenizer):
    settings = {key: getattr(tokenizer, key) for key in ("chat_template", "response_template", "eos_token")}
    core = tokenizer.backend_tokenizer.to_str()
    return {"tokenizer.json": core.encode(), "tokenizer_config.json": json.dumps(settings).encode()}


def codec_of(tokenizer):
    return TextCodec(files_of(tokenizer), [])


def written_reply(tokenizer, stops, reply, later=(), tools=None):
    """The ids of a prompt, and of a reply to it that thinks first, as the template would have it written."""
    asked = [{"role": "user", "content": "go"}]
    prompt = tokenizer.apply_chat_template(asked, tools=tools, tokenize=False, add_generation_prompt=True)
    whole = [*asked, {"role": "assistant", **THOUGHT, **reply}, *later]
    text = tokenizer.apply_chat_template(whole, tools=tools, tokenize=False)
    assert text.startswith(prompt)
    before, ids = (tokenizer.encode(part, add_special_tokens=False) for part in (prompt, text[len(prompt) :]))
    ids.append(stops[0])  # GLM's template leaves it to the next message
    return before, ids[: next(place for place, token in enumerate(ids) if token in stops) + 1]
