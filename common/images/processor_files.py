"""Loading a model's processor for still images, and the files from which every role loads the same one."""

import inspect
import json
from pathlib import Path
from typing import Any

from ..config.fields import suggestion
from ..errors import InputError

_OF_PROCESSOR, _OF_IMAGES = "processor_config.json", "preprocessor_config.json"
_OF_VIDEOS = "video_preprocessor_config.json"


def read_files(
    source: str, model_config: Any, options: dict[str, Any], where: dict[str, Any]
) -> tuple[dict[str, bytes], str | None]:
    """The processor's files with `options` applied, and its chat template if it has one of its own."""
    from transformers.utils.hub import cached_file

    kind = _processor_class(model_config)
    settings, _ = kind.get_processor_dict(source, **where)
    template = settings.pop("chat_template", None)
    settings.pop("image_processor", None)  # it gets a file of its own, which older programs read too

    own = set(inspect.signature(kind.__init__).parameters) - {"self", "kwargs", "chat_template"}
    own -= set(kind.get_attributes())
    plain = _image_processor(source, **where)
    of_images = {*plain.to_dict(), *plain.valid_kwargs.__annotations__}
    if unknown := sorted(options.keys() - own - of_images):
        hint = suggestion(unknown[0], sorted(own | of_images))
        raise InputError(f"images.processor: {kind.__name__} has no setting '{unknown[0]}'; {hint}")
    settings |= {name: options[name] for name in options.keys() & own} | {"processor_class": kind.__name__}
    changed = _image_processor(
        source, **where, **{name: options[name] for name in options.keys() & of_images}
    )

    files = {
        _OF_PROCESSOR: json.dumps(settings, indent=2, sort_keys=True).encode(),
        _OF_IMAGES: changed.to_json_string().encode(),
    }
    if videos := cached_file(source, _OF_VIDEOS, _raise_exceptions_for_missing_entries=False, **where):
        files[_OF_VIDEOS] = Path(videos).read_bytes()  # so that the trained model's processor is whole
    return files, template.get("default") if isinstance(template, dict) else template


def load_processor(folder: Path, tokenizer: Any, model_config: Any) -> Any:
    """Without the parts for video and sound, which would need torchvision."""
    kind = _processor_class(model_config)
    parts = {"image_processor": _image_processor(folder), "tokenizer": tokenizer}
    for_images: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    settings = json.loads((folder / _OF_PROCESSOR).read_bytes())
    return for_images.from_args_and_dict([parts.get(name) for name in kind.get_attributes()], settings)


def _processor_class(model_config: Any) -> Any:
    from transformers import PROCESSOR_MAPPING

    if type(model_config) not in PROCESSOR_MAPPING:
        raise ValueError(f"transformers has no processor for a {model_config.model_type} model")
    try:
        return PROCESSOR_MAPPING[type(model_config)]
    except ImportError as error:  # transformers hides which library it lacks, as torchvision for Gemma 4
        raise ImportError(str(error.__cause__ or error)) from None


def _image_processor(source: str | Path, **options: Any) -> Any:
    """Always Pillow's. torchvision's resizes a little differently, and one machine may lack it."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(source, backend="pil", trust_remote_code=False, **options)
