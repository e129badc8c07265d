"""What is known of a model without loading its weights."""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from common.config.load import read_text
from common.config.model import ModelConfig
from common.errors import InputError, first_line
from common.weights.format import ADAPTER_CONFIG
from learner.storage.hub_commits import pinned

from .image_support import ImageSupport


@dataclass(frozen=True)
class ModelInfo:
    tokenizer: Any
    config: Any
    """The model's `PretrainedConfig`."""
    stop_ids: list[int]
    """Every token that ends a completion: the tokenizer's first, then the generation config's."""
    context_length: int | None
    commits: dict[str, str] = field(default_factory=dict)
    """The hub commits to load from, on a resume. Hub datasets add theirs as they are opened."""
    images: ImageSupport = field(default_factory=ImageSupport)

    def files(self) -> dict[str, bytes]:
        """The config, tokenizer and processor as workers load them, without the model's sampling defaults."""
        with tempfile.TemporaryDirectory() as folder:
            self.config.save_pretrained(folder)
            # As files, named templates would go in a subfolder.
            self.tokenizer.save_pretrained(folder, save_jinja_files=False)
            for name in ("config.json", "tokenizer_config.json"):
                _point_to_code(Path(folder, name), self.config.name_or_path)
            GenerationConfig(eos_token_id=self.stop_ids).save_pretrained(folder)
            self.images.save(Path(folder))
            paths = [path for path in Path(folder).iterdir() if path.is_file() and path.suffix != ".py"]
            return {path.name: path.read_bytes() for path in sorted(paths)}


def _point_to_code(file: Path, model: str) -> None:
    """No code crosses Redis, so workers take a model's own from where the learner found it."""

    def pointed(entry: Any) -> Any:
        if isinstance(entry, list):
            return list(map(pointed, entry))
        return f"{model}--{entry}" if entry and "--" not in entry else entry

    values = json.loads(file.read_bytes())
    if isinstance(classes := values.get("auto_map"), dict):
        values["auto_map"] = {key: pointed(each) for key, each in classes.items()}
        file.write_text(json.dumps(values))


def load_model_info(model: ModelConfig, commits: dict[str, str] | None = None) -> ModelInfo:
    folder, commits = Path(model.name), commits or {}
    if folder.is_absolute() and not folder.is_dir():
        raise InputError(f"model.name: there is no folder {model.name}")
    if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
        raise InputError(
            f"model.name: {model.name} holds an adapter; name its base here, and it in model.lora.adapter"
        )
    where: dict[str, Any] = {"revision": pinned(model.name, model.revision, commits), **model.hub_options}
    where["trust_remote_code"] = model.code_options["trust_remote_code"]
    try:
        config = AutoConfig.from_pretrained(model.name, **{**model.options, **where})
        tokenizer = AutoTokenizer.from_pretrained(model.name, **where)
    except (OSError, ValueError) as error:
        cause = first_line(error)
        raise InputError(f"model.name: cannot load '{model.name}' (is the name right?): {cause}") from None
    if where["trust_remote_code"] and "--" in model.name and getattr(config, "auto_map", None):
        raise InputError(
            "model.name: transformers cannot load a model's own code from a path with '--' in it"
        )
    if model.chat_template:
        # Jinja turns every kind of line end into \n by itself.
        tokenizer.chat_template = read_text(Path(model.chat_template), "chat template")
        if not tokenizer.chat_template.strip():
            raise InputError(f"model.chat_template: {model.chat_template} is empty")
    try:
        generation = GenerationConfig.from_pretrained(model.name, **where)
    except OSError:
        generation = GenerationConfig.from_model_config(config)
    others = generation.eos_token_id
    ids = [tokenizer.eos_token_id, *(others if isinstance(others, list) else [others])]
    stop_ids = list(dict.fromkeys(i for i in ids if i is not None))
    if not stop_ids:
        raise InputError(
            f"model.name: '{model.name}' has no end-of-sequence token, so no completion could end"
        )
    context_length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return ModelInfo(tokenizer, config, stop_ids, context_length, commits)
