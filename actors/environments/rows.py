"""A row's prompt and images, as the user's environment or agent gets them."""

from typing import Any

from common.images.marks import as_parts, with_parts, with_tags
from common.images.pictures import file_url
from common.messages import Prompt


def for_environment(prompt: Prompt) -> dict[str, Any]:
    """The episode's process turns the files into Pillow images."""
    return {"prompt": with_tags(prompt.content), "images": [image.data for image in prompt.images]}


def for_agent(prompt: Prompt) -> dict[str, Any]:
    """Images are data URLs. In the prompt they are parts, which an OpenAI client can send as they are."""
    urls = [file_url(image.data) for image in prompt.images]
    parts = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
    if isinstance(prompt.content, list):
        content: Any = with_parts(prompt.content, parts)
    else:
        content = as_parts(prompt.content, parts) if urls else prompt.content
    return {"prompt": content, "images": urls, "image": next(iter(urls), None)}
