"""Whether a run shows its model images, and the processor if it does."""

import copy
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from common.config import Config
from common.errors import InputError, first_line
from common.images.pictures import BadImage, decode, probe_image, require_pillow
from common.images.processor import Processor
from common.images.processor_files import read_files
from learner.storage.hub_commits import pinned

if TYPE_CHECKING:
    from .model_info import ModelInfo


@dataclass
class ImageSupport:
    """Empty in a run without images. The first source of data that has some fills it, with `use_images`."""

    processor: Processor | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    """The processor's settings, for the workers and the trained model."""
    declined: bool = False
    """Set for a run that began without images. It goes on without them, whatever its data holds."""

    def save(self, folder: Path) -> None:
        for name, data in self.files.items():
            (folder / name).write_bytes(data)


def has_tower(info: "ModelInfo") -> bool:
    return getattr(info.config, "vision_config", None) is not None


def could_see(config: Config, info: "ModelInfo") -> bool:
    """Whether images in the data would be shown to the model."""
    return has_tower(info) and config.images.enabled is not False and not info.images.declined


def use_images(config: Config, info: "ModelInfo") -> Processor:
    """The model's processor, which is loaded on the first call. The model is then loaded with its tower."""
    if info.images.processor:
        return info.images.processor
    model, without = config.model, "or set images.enabled=false to train on the text alone"
    if not has_tower(info):
        raise InputError(
            f"model.name: '{model.name}' takes no images; name a vision-language model, {without}"
        )
    if config.algorithm.needs.search:
        raise InputError(f"A tree search reads its states as text alone; choose another algorithm, {without}")
    require_pillow()
    where = {"revision": pinned(model.name, model.revision, info.commits), **model.hub_options}
    try:
        files, template = read_files(model.name, info.config, config.images.processor, where)
        if template and not model.chat_template:  # the tokenizer's own may know nothing of images
            info.tokenizer.chat_template = template
        with tempfile.TemporaryDirectory() as folder:
            ImageSupport(files=files).save(Path(folder))
            processor = Processor(Path(folder), copy.deepcopy(info.tokenizer), info.config)
        processor.process(decode(probe_image()))
    except BadImage as error:
        raise InputError(f"images.processor: {error}") from None
    except (OSError, ValueError, TypeError, ImportError, AttributeError, KeyError) as error:
        raise InputError(
            f"model.name: cannot load the processor of '{model.name}' ({first_line(error)}); "
            f"check images.processor, {without}"
        ) from None
    info.images.processor, info.images.files = processor, files
    return processor


def settled(config: Config, info: "ModelInfo") -> Config:
    """The settings with `images.enabled` decided, once the data has been opened."""
    if not (info.images.processor or config.images.wanted):
        return config
    use_images(config, info)
    return config.model_copy(update={"images": config.images.model_copy(update={"enabled": True})})
