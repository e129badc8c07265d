"""From a YAML file and `key=value` arguments to a checked config."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ..errors import InputError
from .root import Config


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    return build_config(yaml.safe_load(path.read_text()), path.resolve().parent)


def build_config(values: dict[str, Any], base: Path) -> Config:
    """Check settings whose relative paths start at `base`."""
    try:
        return Config.model_validate(values, context={"base": base})
    except ValidationError as error:
        raise InputError(str(error)) from None
