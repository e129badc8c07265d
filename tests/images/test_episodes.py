"""Images from environments, tools and agents: a reply is trained after those that it was sampled after."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

from actors.environments.album import Album
from actors.environments.pool import EpisodeFailed
from common.images import processor, sources
from common.images.marks import END, MARK, given
from common.images.pictures import decode
from common.messages import Group, encode
from common.messages import decode as decode_message
from common.segments import added_images
from learner.policy.interface import TokenSequence
from tests.support.episodes import Scripted, episodes_of, tool_call
from tests.support.image_sides import ON
from tests.support.images import PLACEHOLDER, make_vision_model, png
from tests.support.sides import Sides

CODE = '''
import base64
import numpy as np
import PIL.Image

def flat(colour, width=24):
    return PIL.Image.new("RGB", (width, 16), colour)

class Rooms:
    def reset(self, prompt, images, image):
        assert prompt == "<image>go" and [image.size] == [each.size for each in images] == [(24, 24)]
        self.views = iter([flat("red", 40), ["a", np.asarray(flat("blue")), "<|image_pad|>", {"type": "image", "path": "wall.png"}], "end"])
        return ["You see", flat("green")]

    def step(self, action):
        view = next(self.views)
        return view, 0, view == "end"

class Gives:
    def reset(self, first):
        return eval(first)

    def step(self, action):
        return "", 0, True

def zoom(factor: int):
    """Zoom in."""
    return [{"type": "text", "text": "closer:"}, {"type": "image", "image": flat("red", 8 * factor)}]

def agent(prompt, images):
    from anthropic import Anthropic
    from openai import BadRequestError, OpenAI

    wall = base64.b64encode(open("wall.png", "rb").read()).decode()
    url, client = f"data:image/png;base64,{wall}", OpenAI()

    def chat(messages):
        return client.chat.completions.create(model="m", messages=messages, max_tokens=1).choices[0].message.content

    def shown(url):
        return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}

    asked = [{"role": "user", "content": prompt}]
    said = {"role": "assistant", "content": chat(asked)}
    chat([*asked, said, shown(url)])
    chat([{"role": "user", "content": [shown(url)["content"][0], prompt[1]]}, said, shown(url)])
    client.responses.create(model="m", max_output_tokens=3, input=[{"content": [{"type": "input_image", "image_url": images[0]}]}])
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": wall}}
    Anthropic().messages.create(model="m", max_tokens=3, messages=[{"role": "user", "content": [block]}])
    for bad, reason in (("wall.png", "must come as"), (url[:80], "image_damaged"), ("https://example.invalid/a.png", "fetch_urls")):
        try:
            chat([shown(bad)])
        except BadRequestError as error:
            assert reason in str(error), error
        else:
            raise AssertionError(bad)
    return 1.0
'''  # noqa: E501
ROW, WALL = png(1), png(2)


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("episodes")
    (folder / "mine.py").write_text(CODE)
    (folder / "wall.png").write_bytes(WALL)
    model = make_vision_model(folder / "model", "qwen3_vl")
    with contextlib.closing(Sides(model, folder / "generator", images=ON)) as sides:
        yield sides


def opened(sides, environment, images=ON):
    settings = {
        "data": {"max_prompt_tokens": 360, "chat": None if images else False},
        "sampling": {"max_new_tokens": 150},
    }
    folder = sides.folder.parent
    return episodes_of(folder, folder / "model", environment=environment, images=images, **settings)


def play(sides, environment, engine, row, group_size=1):
    async def run():
        async with opened(sides, environment) as table:
            table.use(engine)
            task = table.task(row, group_size=group_size)
            return encode(Group(task=task, completions=await table.episodes.play(Group(task=task))))

    data = sides.run(run())
    return decode_message(data, Group), data


def largest_gap(sides, group):
    task, segments = group.task, [segment for each in group.completions for segment in each.segments]
    sequences = [
        TokenSequence(task.prompt_of(s), s.token_ids, s.arrays["loss_mask"], 1.0, images=task.images_of(s))
        for s in segments
    ]
    sampled = np.concatenate([s.arrays["sampler_logps"][s.arrays["loss_mask"]] for s in segments])
    return np.abs(torch.cat(sides.policy.score(sequences)).numpy() - sampled).max()


def test_an_environment_shows_images_at_every_turn(sides):
    environment = {"use": "mine.py:Rooms", "max_turn_tokens": 4}
    group, data = play(sides, environment, sides.engine, {"images": [ROW]}, group_size=3)
    assert largest_gap(sides, group) < 1e-4
    assert data.count(ROW) == data.count(WALL) == 1
    for completion in group.completions:
        (segment,) = completion.segments
        sizes = [decode(image.data).size for image in group.task.images_of(segment)]
        assert sizes == [(24, 24), (24, 16), (40, 16), (24, 16), (24, 24)]
        assert len(added_images(group.task.prompt.images, completion.segments)) == 4
        told = segment.token_ids[~completion.loss_mask]
        assert (told == PLACEHOLDER).sum() == sum(image.length for image in segment.images)
        episode = completion.episode
        assert [episode.observation, episode.turns[0].observation] == ["You see<image>", "<image>"]


def test_an_environments_address_is_read_at_each_turn_and_an_agents_once(sides):
    for resent, distinct in ((False, 2), (True, 1)):
        album, text = Album(sides.info.images.processor), given("http://example.invalid/screen.png")
        with mock.patch.object(sources, "_fetch", side_effect=[ROW, WALL]):
            assert len({album.admitted(text, resent=resent) for _ in range(2)}) == distinct


def test_a_groups_episodes_and_their_later_turns_prepare_an_image_once(sides):
    own = processor.Processor.in_folder(sides.folder.parent / "model", {})
    ids, images = own.encode(MARK, [(ROW, (24, 24))], sides.info.tokenizer.encode)
    with mock.patch.object(processor, "decode", wraps=decode) as decoded:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: own.check(ids, images), range(8)))
        own._pixels.clear()  # as other episodes' images do
        own.check(ids, images)
    assert decoded.call_count == 1


def test_a_tool_returns_an_image(sides):
    engine = Scripted(sides.info.tokenizer, [tool_call("zoom", factor=5), "done"])
    shown, sample = [], engine.sample
    engine.sample = lambda *arguments, images=(): shown.append(images) or sample(*arguments)
    group, _ = play(sides, {"tools": ["mine.py:zoom"]}, engine, {})
    (completion,) = group.completions
    assert shown == [(), group.task.images_of(completion.segments[0])]
    assert decode(shown[1][0].data).size == (40, 16)
    assert completion.episode.messages[1]["content"] == "closer:<image>"


def test_an_agent_sends_images_in_every_protocol(sides):
    class Engine:
        """Ends each first reply with a letter, so that its text survives the way to the client and back."""

        capacity = 8

        async def sample(self, prompt, n, limit, *others, images):
            if limit > 1:
                return await sides.engine.sample(prompt, n, limit, *others, images=images)
            letter = np.int32(sides.info.tokenizer.encode("x", add_special_tokens=False))
            return await sides.engine.score(prompt, [letter], images)

    group, data = play(sides, {"agent": "mine.py:agent"}, Engine(), {"images": [ROW]})
    assert largest_gap(sides, group) < 1e-4
    assert data.count(ROW) == data.count(WALL) == 1
    (completion,) = group.completions
    # The third request has the second one's token ids and another first image, so it must not continue it.
    seen = [[image.data for image in group.task.images_of(segment)] for segment in completion.segments]
    assert seen == [[ROW, WALL], [WALL, WALL], [ROW], [WALL]]
    assert completion.episode.agent.requests[0].told[0].text == "<image>go"


def test_what_cannot_be_shown_fails_the_episode_with_the_reason(sides):
    forged = repr(f"{MARK}@wall.png{END}")
    chat = '[{"role": "user", "content": ["a", flat("red")]}]'

    async def first_prompts(images, cases):
        async with opened(sides, {"use": "mine.py:Gives"}, images) as table:
            prompts = (table.episodes.first_prompt(table.task({"first": first})) for first in cases)
            found = await asyncio.gather(*prompts, return_exceptions=True)
        return [str(each) if isinstance(each, EpisodeFailed) else len(each.images) for each in found]

    cases = [
        forged,
        chat,
        '{"type": "image", "image": "gone.png"}',
        'flat("red", 99)',
        '[flat("red"), flat("blue")]',
    ]
    limits = {"max_pixels": 1000, "max_count": 1}
    text, messages, missing, large, many = sides.run(first_prompts(limits, cases))
    assert (text, messages) == (0, 1)
    assert "image_missing" in missing and "images.max_pixels" in large and "images.max_count" in many
    assert "see images.enabled" in sides.run(first_prompts({}, ['flat("red")']))[0]
