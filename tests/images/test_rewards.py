"""Reward functions and the judge get the images that the model saw."""

import base64

from common.images.marks import MARK
from common.images.message import PlacedImage
from tests.rewards.test_judge import says, server  # noqa: F401
from tests.support.images import png
from tests.support.scoring import group_of, own, score_all

A, B = png(1, 24, 8), png(2, 5, 7)
ON = {"enabled": True}


def with_images(prompt, *files):
    group = group_of(["a", "b"], prompt=prompt, shown="x" * 8)
    images = tuple(PlacedImage(data=data, start=start, length=1) for start, data in enumerate(files))
    task = group.task.model_copy(update={"prompt": group.task.prompt.model_copy(update={"images": images})})
    return group.model_copy(update={"task": task})


def test_functions_get_pillow_images_in_trls_and_verls_forms(tmp_path):
    source = """
    def trl(prompts, images, image, log_extra, **_):
        log_extra("prompt", [p if isinstance(p, str) else [q.get("text") or q["image"].width for q in p[0]["content"]] for p in prompts])
        return [sum(each.width for each in own) + (first.height if first else 0) for own, first in zip(images, image)]

    def verl(solution_str, images, **_):
        return len(images)
    """  # noqa: E501
    chat = [{"role": "user", "content": f"{MARK}or{MARK}"}]
    groups = [with_images(chat, A, B), with_images(f"Q{MARK}", B), with_images("Q")]
    scores = score_all(tmp_path, [own(tmp_path, source, name) for name in ("trl", "verl")], groups, images=ON)
    assert [each.rewards for each in scores] == [
        {"trl": [trl] * 2, "verl": [verl] * 2} for trl, verl in ((37, 2), (12, 1), (0, 0))
    ]
    assert [str(each.extras["prompt"][0]) for each in scores] == ["[24, 'or', 5]", "Q<image>", "Q"]


def test_the_judge_passes_them_on_if_asked(server, tmp_path):  # noqa: F811
    server.answer = lambda _: says("Score: 5")
    for shown in (False, True):
        score_all(tmp_path, [server.reward(images=shown)], [with_images(f"{MARK}Q{MARK}", A, B)], images=ON)
    without, (*images, text) = (server.requests[index][2]["messages"][0]["content"] for index in (0, -1))
    assert "<image>Q<image>" in without and "<image>Q<image>" in text["text"]
    assert [part["image_url"]["url"] for part in images] == [
        f"data:image/png;base64,{base64.b64encode(data).decode()}" for data in (A, B)
    ]
