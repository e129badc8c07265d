"""Settings of the weight channel."""

import re
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from .fields import Section, _location

# Azure names a container in front of an @, so there only `user:password@` is a credential.
_CREDENTIALS = re.compile(r"://[^/]*:[^@]*@|(?<!abfs)(?<!abfss)://[^/]*@|://.*\?")


class WeightsConfig(Section):
    url: str | None = Field(None, min_length=1)
    """A folder or fsspec URL (`s3://bucket/prefix`) that every generator can read. Default: through Redis."""

    @field_validator("url", mode="before")
    @classmethod
    def _check_url(cls, url: Any, info: ValidationInfo) -> Any:
        if not isinstance(url, str) or "://" not in url:
            return _location(url, info)
        if _CREDENTIALS.search(url):
            raise ValueError(
                "the URL has a user, a password or a query, and settings are copied to Redis and the run "
                "folder; put credentials in environment variables instead"
            )
        return str(url)
