"""From the ways in which people give an image to the bytes of its file, within the run's limits."""

import base64
import binascii
import re
import stat
import time
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from ..config.images import ImagesConfig
from .marks import is_picture
from .pictures import BadImage, as_url, decode, encode

OVERSIZED = "data:image/oversized,"
"""Stands for the images of a row that was too large to be read."""
FETCH_S = 30

_KEYS = ("bytes", "base64", "image", "image_url", "url", "path", "src")
"""Where an object may hold its image. `datasets` keeps a stale `path` beside `bytes`, so that comes late."""
_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif)(\?.*)?\s*\Z", re.I)
# How each of the formats begins in base64, in which the readers of tables hand bytes on.
_BASE64 = re.compile(r"(iVBORw0KGg|/9j/|UklGR|R0lGOD|Qk|SUkqA|TU0AK|AAAA..Z0eXB)[A-Za-z0-9+/\r\n]{30}")
_BASE64_SIGNS = re.compile(r"[A-Za-z0-9+/\r\n]*={0,2}\s*")
_LONGEST_PATH = 4096


def is_image_file(value: Any) -> bool:
    return isinstance(value, bytes) and bool(_BASE64.match(base64.b64encode(value[:48]).decode()))


def unwrapped(value: Any) -> Any:
    """What an object such as `{"bytes": ...}` or `{"image_url": {"url": ...}}` holds. None if nothing."""
    while isinstance(value, dict):
        value = next((value[key] for key in _KEYS if value.get(key) is not None and value[key] != ""), None)
    return value


def looks_like_image(value: Any) -> bool:
    """Tells images from other things that a column called `image` may hold, such as a container's name."""
    if isinstance(value, dict) and value.get("bytes"):
        return True
    if not isinstance(value := unwrapped(value), str):
        return False
    has_scheme = value.lstrip()[:11].lower().startswith(("data:image/", "http://", "https://"))
    return has_scheme or bool(_BASE64.match(value) or _SUFFIX.search(value[-_LONGEST_PATH:]))


def read_images(
    values: Sequence[Any], limits: ImagesConfig, folder: Path | None
) -> list[tuple[bytes, tuple[int, int]]]:
    """Each image's file, which has been decoded once to check it, and its size. Raises `BadImage`.

    Relative paths start at `folder`.
    """
    if (count := len(values)) > limits.max_count:
        raise BadImage("image_count", f"{count:,} images are over images.max_count ({limits.max_count})")
    found, room = [], limits.max_bytes
    for number, value in enumerate(map(unwrapped, values), 1):
        try:
            data = _read(value, limits, folder, room)
            _check_bytes(len(data), room, limits)
            found.append((data, decode(data, limits.max_pixels).size))
        except BadImage as error:
            raise BadImage(error.reason, f"image {number}{_name(value)}: {error}") from None
        room -= len(data)
    return found


def as_data_url(value: Any) -> str:
    """A Pillow image or the bytes of a file, as a row in JSON can hold it."""
    return as_url(value if isinstance(value, bytes) else as_file(value), "*")


def portable(value: Any) -> Any:
    """A copy of nested lists and dicts in which each Pillow image or image file is a data URL."""
    if isinstance(value, dict):
        return {key: portable(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(portable, value))
    return as_data_url(value) if is_picture(value) or is_image_file(value) else value


def as_file(value: Any) -> bytes:
    """A Pillow image, or an array of height × width × channels, as a lossless file."""
    import PIL.Image

    try:
        picture = value if is_picture(value) else PIL.Image.fromarray(value)
        file_format = "PNG" if picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF"
        return encode(picture, file_format, exif=picture.getexif())
    except (OSError, TypeError, ValueError) as error:
        raise BadImage("image_damaged", f"it cannot be saved: {error!s:.100}") from None


def _read(value: Any, limits: ImagesConfig, folder: Path | None, room: int) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if is_picture(value) or hasattr(value, "__array_interface__"):
        return as_file(value)
    if value is None or value == "":
        raise BadImage("image_missing", "it is empty")
    if not isinstance(value, str | Path):
        raise BadImage("image_damaged", f"it is a {type(value).__name__}, not a path, a URL or bytes")
    if "\0" in (text := str(value)):  # bytes that a table's reader took for text, as they are valid UTF-8
        return text.encode(errors="replace")
    text = text.strip()
    scheme = text[:8].lower()
    if scheme.startswith("data:"):
        header, _, body = text.partition(",")
        return _from_base64(unquote(body)) if header.lower().endswith(";base64") else unquote_to_bytes(body)
    if scheme.startswith(("http://", "https://")):
        return _fetch(text, limits, room)
    if _is_base64(text):
        return _from_base64(text)
    if scheme.startswith("file://"):
        text = unquote(text[len("file://") :])
    elif re.match(r"\w+://", text):
        raise BadImage("image_missing", "only files, data URLs and http or https addresses can be read")
    return _read_file(text, limits, folder, room)


def _is_base64(text: str) -> bool:
    return bool((len(text) > _LONGEST_PATH or _BASE64.match(text)) and _BASE64_SIGNS.fullmatch(text))


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==", altchars=b"-_")  # padding is often left out
    except (binascii.Error, ValueError):
        raise BadImage("image_damaged", "its base64 is damaged") from None


def _read_file(text: str, limits: ImagesConfig, folder: Path | None, room: int) -> bytes:
    path = Path(text.replace("\\", "/"))  # as a table made on Windows has it
    try:
        if not (path := path.expanduser()).is_absolute():
            if folder is None:
                raise BadImage("image_missing", "a relative path has no folder to start from here")
            path = folder / path
        # macOS spells the accents in a file's name in another way than most programs do.
        spellings = (Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))
        path = next(filter(Path.exists, [path, *spellings]), path)
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
            raise BadImage("image_missing", f"{path} is not a file")
        _check_bytes(status.st_size, room, limits)
        return path.read_bytes()
    except (OSError, RuntimeError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadImage("image_missing", f"cannot read {path!s:.300}: {cause}") from None


def _fetch(url: str, limits: ImagesConfig, room: int) -> bytes:
    if not limits.fetch_urls:
        raise BadImage("image_not_fetched", "addresses are fetched only with images.fetch_urls=true")
    import httpx

    data, deadline = bytearray(), time.monotonic() + FETCH_S
    try:
        # Uncompressed, so that the bytes that are counted are the bytes that are kept.
        with httpx.Client(headers={"Accept-Encoding": "identity"}, timeout=FETCH_S / 3) as client:
            request: httpx.Request | None = client.build_request("GET", url)
            for _ in range(6):  # httpx would read a redirect's whole body
                assert request
                reply = client.send(request, stream=True)
                if not (request := reply.next_request):
                    break
                reply.close()
                _check_time(deadline)
            if reply.status_code != 200:
                raise BadImage("image_missing", f"the server answered with status {reply.status_code}")
            for chunk in reply.iter_raw():
                data += chunk
                _check_bytes(len(data), room, limits)
                _check_time(deadline)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise BadImage("image_missing", f"it cannot be fetched: {type(error).__name__}") from None
    return bytes(data)


def _check_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise BadImage("image_missing", f"it did not arrive within {FETCH_S} s")


def _check_bytes(size: int, room: int, limits: ImagesConfig) -> None:
    if size > room:
        others = " with the images before it," if room < limits.max_bytes else ""
        raise BadImage("image_too_large", f"it is{others} over images.max_bytes ({limits.max_bytes:,})")


def _name(value: Any) -> str:
    """For an error: a path, or an address without the parts that may hold a secret."""
    if not isinstance(value, str | Path) or "\0" in (text := str(value).strip()):
        return ""
    if text[:5].lower() == "data:" or _is_base64(text) or not text:
        return ""
    if "://" in text:
        try:
            parts = urlsplit(text)
        except ValueError:
            return ""
        text = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return f" ({text!r:.120})"
