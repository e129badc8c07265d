"""From a cell to pixels: every way to give an image, what a viewer would show, and the limits."""

import base64
import io
import os
import struct
import threading
import tracemalloc
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import PIL.Image
import pytest
from PIL import ImageCms

from common.config.images import ImagesConfig
from common.images.message import PlacedImage
from common.images.pictures import BadImage, data_url, decode, encode
from common.images.sources import looks_like_image, read_images
from common.messages import BadMessage, Completion, Group, Prompt, Task
from common.messages import decode as decode_message
from common.messages import encode as encode_message
from common.segments import Segment

pytestmark = pytest.mark.quick

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def flag():
    """Red on the left, and blue on the right."""
    picture = PIL.Image.new("RGB", (32, 16), RED)
    picture.paste(BLUE, (16, 0, 32, 16))
    return picture


PNG = encode(flag())
BASE64 = base64.b64encode(PNG).decode()


def read(value, folder=None, **limits):
    ((data, _),) = read_images([value], ImagesConfig(**limits), folder)
    return decode(data)


def assert_shows(picture, left, right):
    assert (picture.mode, picture.size) == ("RGB", (32, 16))
    np.testing.assert_allclose([picture.getpixel((4, 8)), picture.getpixel((28, 8))], [left, right], atol=4)


def refusal(value, folder=None, **limits):
    with pytest.raises(BadImage) as error:
        read(value, folder, **limits)
    return error.value.reason, str(error.value)


def test_every_way_to_give_an_image_reads_the_same(tmp_path):
    (tmp_path / "sub").mkdir()
    (file := tmp_path / "sub" / "a b.png").write_bytes(PNG)
    url = f"data:image/png;base64,{BASE64}"
    as_text = ["sub/a b.png", " sub\\a b.png ", str(file), file.as_uri(), url, url.rstrip("="), BASE64]
    (tmp_path / "bl\u00e5.png").write_bytes(PNG)
    as_text.append("bla\u030a.png")
    as_text.append(base64.encodebytes(PNG).decode())
    wrapped = [{"bytes": BASE64, "path": "gone.png"}, {"bytes": None, "path": "sub/a b.png"}, {"image": url}]
    wrapped.append({"type": "image_url", "image_url": {"url": url, "detail": "low"}})
    assert all(map(looks_like_image, as_text + wrapped))
    for value in [*as_text, *wrapped, PNG, file, flag(), np.asarray(flag())]:
        assert_shows(read(value, tmp_path), RED, BLUE)
    assert not any(map(looks_like_image, ["swebench/django:4.2", "python:3.12", "", None, 7, {"name": "a"}]))


@pytest.mark.parametrize("file_format", ["JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_the_usual_formats_are_read(file_format):
    data = encode(flag(), file_format, **({} if file_format == "TIFF" else {"quality": 100}))
    assert_shows(read(base64.b64encode(data).decode()), RED, BLUE)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (5, "TRANSPOSE"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_a_rotated_jpeg_is_upright(orientation, stored):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    data = encode(flag().transpose(PIL.Image.Transpose[stored]), "JPEG", exif=exif, quality=100)
    assert_shows(decode(data), RED, BLUE)
    assert_shows(read(PIL.Image.open(io.BytesIO(data))), RED, BLUE)
    for_a_judge = base64.b64decode(data_url(data).partition(",")[2])
    assert_shows(PIL.Image.open(io.BytesIO(for_a_judge)), RED, BLUE)


def halves(mode, left, right):
    picture = PIL.Image.new(mode, (32, 16), left)
    picture.paste(PIL.Image.new(mode, (16, 16), right), (16, 0))
    return picture


def test_grey_cmyk_and_transparent_images_look_as_in_a_viewer():
    grey, palette = (128,) * 3, flag().quantize(2)
    cases = [
        (encode(halves("L", 128, 255)), grey, WHITE),
        (encode(halves("1", 0, 1)), (0, 0, 0), WHITE),
        (encode(halves("I;16", 32896, 65535)), grey, WHITE),
        (encode(halves("F", 0.5, 1.0), "TIFF"), grey, WHITE),
        (encode(flag().convert("CMYK"), "JPEG", quality=100), RED, BLUE),
        (encode(halves("RGBA", (0, 0, 0, 0), (0, 0, 255, 128))), WHITE, (127, 127, 255)),
        (encode(halves("LA", (0, 0), (128, 255))), WHITE, grey),
        (encode(palette, transparency=palette.getpixel((0, 0))), WHITE, BLUE),
        (encode(flag(), transparency=RED), WHITE, BLUE),
        (encode(flag(), "GIF", save_all=True, append_images=[halves("RGB", WHITE, WHITE)]), RED, BLUE),
    ]
    for data, left, right in cases:
        assert_shows(decode(data), left, right)


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    assert_shows(decode(encode(flag(), icc_profile=swapped)), BLUE, RED)
    assert_shows(decode(encode(flag(), icc_profile=b"rubbish")), RED, BLUE)


def claiming(width, height):
    """A small PNG whose header gives this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_images_are_refused_by_name_and_in_little_memory(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2**32)
    jpeg = encode(PIL.Image.effect_noise((64, 64), 50), "JPEG")
    cases = {
        "image_missing": [
            "gone.png",
            "pipe.png",
            ".",
            "",
            None,
            {"bytes": None},
            "s3://bucket/a.png",
            "a" * 999,
        ],
        "image_damaged": [b"", b"<html>", PNG[:-30], jpeg[: len(jpeg) // 2], "data:image/png;base64,A", 7],
        "image_too_large": [
            "huge.png",
            claiming(8000, 8000),
            claiming(10_000, 10_000),
            claiming(2**30, 2**30),
        ],
    }
    cases["image_damaged"].append(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    decode(PNG)
    tracemalloc.start()
    for reason, values in cases.items():
        assert [refusal(value, tmp_path)[0] for value in values] == [reason] * len(values)
    assert tracemalloc.get_traced_memory()[1] < 2**24
    tracemalloc.stop()
    assert f"image 1 ('gone.png'): cannot read {tmp_path}/gone.png" in refusal("gone.png", tmp_path)[1]
    assert "32 × 16 pixels, over images.max_pixels (511)" in refusal(PNG, max_pixels=511)[1]
    assert read(PNG, max_pixels=512, max_bytes=len(PNG))


def test_the_limits_cover_all_images_of_a_sequence():
    with pytest.raises(BadImage, match=r"image 2: it is with the images before it, over images\.max_bytes"):
        read_images([PNG, PNG], ImagesConfig(max_bytes=2 * len(PNG) - 1), None)
    with pytest.raises(BadImage, match=r"3 images are over images\.max_count"):
        read_images([PNG] * 3, ImagesConfig(max_count=2), None)


@pytest.fixture
def site(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            moved = {"/moved": "/a.png", "/loop": "/loop"}.get(self.path)
            self.send_response(302 if moved else 200 if self.path in ("/a.png", "/endless") else 404)
            self.send_header("Location", moved or "")
            self.end_headers()
            self.wfile.write(PNG)
            while self.path == "/endless":
                self.wfile.write(bytes(2**16))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # the client hangs up on the endless reply
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_an_address_is_fetched_only_if_that_is_allowed(site):
    assert refusal(f"{site.url}/a.png")[0] == "image_not_fetched" and not site.paths
    assert_shows(read(f"{site.url}/moved", fetch_urls=True), RED, BLUE)
    assert refusal(f"{site.url}/endless", fetch_urls=True)[0] == "image_too_large"
    assert refusal(f"{site.url}/loop", fetch_urls=True)[0] == "image_missing"
    reason, text = refusal(f"{site.url}/gone.png?token=secret", fetch_urls=True)
    assert reason == "image_missing" and "status 404" in text and "secret" not in text


def test_a_message_holds_each_image_once():
    first, second = os.urandom(50_000), os.urandom(50_000)
    prompt = Prompt(token_ids=[5, 5], content="", images=[PlacedImage(data=first, start=0, length=2)])
    task = Task(id="1", prompt=prompt, version=0, group_size=8, max_new_tokens=9, temperature=1)
    arrays = {"sampler_logps": np.zeros(3, np.float32), "loss_mask": np.array([True, False, True])}
    answer = [PlacedImage(data=second, start=1, length=1)]
    own = {"prompt": [5, 5, 6], "prompt_images": prompt.images, "token_ids": [7, 5, 7], "arrays": arrays}
    segment = Segment(**own, images=answer)
    group = Group(
        task=task, completions=[Completion(segments=[segment], spans=[(0, 3)], finish_reason="stop")] * 8
    )
    data = encode_message(group)
    assert data.count(first) == data.count(second) == 1
    (received,) = decode_message(data, Group).completions[7].segments
    assert [(i.data, i.start) for i in task.images_of(received.followed_by(received))] == [
        (first, 0),
        (second, 4),
        (second, 7),
    ]
    assert b"images" not in encode_message(Prompt(token_ids=[5], content=""))
    for start in (0, 3):  # on a token that is trained, and past the end
        wrong = segment.model_copy(update={"images": (answer[0].model_copy(update={"start": start}),)})
        with pytest.raises(BadMessage, match="image"):
            completion = Completion.model_construct(segments=[wrong], spans=[(0, 3)], finish_reason="stop")
            decode_message(encode_message(completion), Completion)
