"""Decoding an image file to the pixels that a viewer shows, and encoding pixels again."""

import base64
import contextlib
import importlib.util
import io
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError, first_line, needs_extra

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow knows many more, some of which it hands to other programs."""

_ORIENTATION = 0x0112


class BadImage(ValueError):
    """An image that cannot be used. `reason` is the name under which its row is counted."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def require_pillow() -> None:
    if importlib.util.find_spec("PIL") is None:
        raise InputError(f"a run with images {needs_extra('images')}")


def decode(data: bytes, max_pixels: int | None = None) -> "Image":
    """Upright, in sRGB, with transparency on white. Of an animation, the first frame. Raises `BadImage`."""
    import PIL.Image
    from PIL import ImageOps

    try:
        picture: Image = PIL.Image.open(io.BytesIO(data), formats=FORMATS)  # reads only the header
        _check_size(picture, max_pixels)
        picture.load()
        with contextlib.suppress(Exception):  # a viewer ignores metadata that it cannot read
            ImageOps.exif_transpose(picture, in_place=True)
        return _in_rgb(picture)
    except BadImage:
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise BadImage("image_too_large", "it has far more pixels than images.max_pixels") from None
    except PIL.UnidentifiedImageError:
        raise BadImage("image_damaged", f"it is damaged, or is none of {', '.join(FORMATS)}") from None
    except Exception as error:  # each format's decoder has errors of its own
        raise BadImage("image_damaged", f"it is damaged: {first_line(error):.100}") from None


def _check_size(picture: "Image", max_pixels: int | None) -> None:
    if max_pixels and picture.width * picture.height > max_pixels:
        size = f"{picture.width:,} × {picture.height:,} pixels"
        raise BadImage("image_too_large", f"it has {size}, over images.max_pixels ({max_pixels:,})")


def _in_rgb(picture: "Image") -> "Image":
    import PIL.Image

    alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
    profile = picture.info.get("icc_profile")
    picture.info = {}
    if picture.mode.startswith("I") or picture.mode == "F":  # Pillow would clip these, not scale them
        values = np.nan_to_num(np.asarray(picture, np.float32))
        white = 1 if picture.mode == "F" else 65535
        picture = PIL.Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if picture.mode not in ("L", "RGB", "CMYK"):
        picture = picture.convert("L" if picture.mode == "LA" else "RGB")
    picture = _in_srgb(picture, profile).convert("RGB")
    if alpha:
        picture = PIL.Image.composite(picture, PIL.Image.new("RGB", picture.size, "white"), alpha)
    picture.info = {}
    return picture


def _in_srgb(picture: "Image", profile: bytes | None) -> "Image":
    from PIL import ImageCms

    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):  # a viewer ignores a profile that does not fit
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    return picture


def encode(picture: "Image", file_format: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, file_format, **options)
    return file.getvalue()


def data_url(data: bytes) -> str:
    """For a program that may ignore rotation, profiles or transparency: the pixels that the model saw."""
    import PIL.Image

    header = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
    is_plain = header.mode == "RGB" and not {"icc_profile", "transparency"} & header.info.keys()
    if is_plain and header.format in ("JPEG", "PNG") and header.getexif().get(_ORIENTATION, 1) == 1:
        return as_url(data, header.format)
    if header.format in ("JPEG", "MPO"):  # as a PNG, a photo would grow tenfold
        return as_url(encode(decode(data), "JPEG", quality=95), "JPEG")
    return as_url(encode(decode(data)), "PNG")


def file_url(data: bytes) -> str:
    """The very file as a data URL."""
    import PIL.Image

    found = PIL.Image.open(io.BytesIO(data), formats=FORMATS).format
    return as_url(data, found if found in FORMATS else "JPEG")  # a camera's MPO is one


def preview(data: bytes, edge: int = 448) -> dict[str, Any]:
    """The image's size, and a small JPEG of it as a data URL."""
    picture = decode(data)
    size = {"width": picture.width, "height": picture.height}
    picture.thumbnail((edge, edge))
    return size | {"thumbnail": as_url(encode(picture, "JPEG", quality=80), "JPEG")}


def as_url(data: bytes, file_format: str) -> str:
    return f"data:image/{file_format.lower()};base64,{base64.b64encode(data).decode()}"


def probe_image() -> bytes:
    """A small picture that differs everywhere, and is not square, so that wrong positions show."""
    import PIL.Image

    y, x = np.mgrid[:64, :128]
    colours = np.stack([2 * x, 4 * y, 255 * ((x // 16 + y // 16) % 2)], axis=-1)
    return encode(PIL.Image.fromarray(colours.astype(np.uint8)))
