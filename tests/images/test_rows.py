"""Rows with images become prompts, in the layouts that users of TRL and verl have."""

import base64
import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.config import build_config
from common.errors import InputError
from common.images.marks import given, with_tags
from common.images.pictures import decode
from common.images.tower_memory import tower_bytes
from learner.data.held_out import read_held_out
from learner.data.prompts import Unusable
from learner.data.training import TrainingData
from learner.flow.ledger import Ledger
from learner.policy.image_support import settled
from learner.policy.memory_plan.choice import Layout
from learner.policy.memory_plan.machine import Card, Machine, read_machine
from learner.policy.model_info import load_model_info
from learner.policy.policy import Policy
from learner.storage.changes import refuse_fixed_changes
from learner.storage.journal import Journal
from learner.storage.recovery import recall_images
from learner.storage.run_folder import RunFolder
from rollstream import load_config
from rollstream.check.report import check
from tests.support.data_files import data_config, write_rows
from tests.support.images import PLACEHOLDER, make_vision_model, picture, png

A, B = png(1), png(2, 48, 16)
URL = f"data:image/png;base64,{base64.b64encode(A).decode()}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


@pytest.fixture
def opened(tmp_path, model):
    (tmp_path / "a.png").write_bytes(A)
    (tmp_path / "b.png").write_bytes(B)

    def open_data(rows=None, *overrides, model=model, **data):
        config = data_config(tmp_path, rows, *overrides, model=model, shuffle=False, **data)
        info, doubts = load_model_info(config.model), []
        data = TrainingData(config, info, doubts.append)
        data.config, data.info, data.doubts = settled(config, info), info, doubts
        return data

    return open_data


def seen(data):
    """Each prompt's text and images."""
    return [
        (
            with_tags(p.content if isinstance(p.content, str) else p.content[-1]["content"]),
            [i.data for i in p.images],
        )
        for p in iter(data.next, None)
    ]


def user(*parts):
    return [
        {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}
    ]


def test_columns_tags_and_parts(opened):
    blank = {"type": "image", "text": None}
    cases = [
        ({"prompt": "Q", "image": "a.png"}, ("<image>Q", [A])),
        ({"prompt": "Q <image> R <image>", "images": ["b.png", URL]}, ("Q <image> R <image>", [B, A])),
        ({"prompt": user("Q"), "Images": [{"path": "b.png"}]}, ("<image>Q", [B])),
        ({"prompt": user("Q", blank, blank), "images": ["a.png", "b.png"]}, ("Q<image><image>", [A, B])),
        ({"prompt": user({"type": "image", "image": "b.png"}, "Q")}, ("<image>Q", [B])),
        ({"prompt": user({"type": "image_url", "image_url": {"url": URL}})}, ("<image>", [A])),
        ({"prompt": "", "image": "a.png"}, ("<image>", [A])),
        ({"prompt": "Q", "image": None}, ("Q", [])),
        ({"prompt": "What is SVG's <image>?"}, ("What is SVG's <image>?", [])),
    ]
    data = opened([row for row, _ in cases])
    assert seen(data) == [expected for _, expected in cases]
    assert data.config.images.enabled is True and not data.skipped and not data.doubts


def test_tables_of_every_kind(opened, tmp_path):
    rows = [
        {"prompt": "<image>Q<image>", "images": [{"bytes": A, "path": "x.png"}, {"bytes": B, "path": None}]}
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "verl.parquet")
    pq.write_table(pa.table({"prompt": ["<image>Q<image>"], "image": [[A, B]]}), tmp_path / "bytes.parquet")
    dataset = datasets.Dataset.from_list([{"prompt": "<image>Q<image>", "images": [decode(A), decode(B)]}])
    dataset.save_to_disk(tmp_path / "saved")
    for name, cell in (("json.csv", json.dumps(["a.png", "b.png"])), ("pandas.csv", str(["a.png", "b.png"]))):
        with (tmp_path / name).open("w") as file:
            csv.writer(file).writerows([["prompt", "images"], ["<image>Q<image>", cell]])
    (tmp_path / "nested/deep").mkdir(parents=True)
    write_rows(
        tmp_path / "nested/deep/a.jsonl",
        [{"prompt": "<image>Q<image>", "images": ["../../a.png", "../../b.png"]}],
    )
    write_rows(
        tmp_path / "nested/b.jsonl", [{"prompt": "<image>Q<image>", "images": ["../a.png", "../b.png"]}]
    )
    objects = [dataset, [{"prompt": "<image>Q<image>", "images": [decode(A), B]}]]
    others = {"model": "unused", "rewards": "length", "run": {"dir": str(tmp_path / "run")}}
    saved = [load_config(others | {"data": {"train": each}}).data.train[0].path for each in objects]
    for path in ("verl.parquet", "bytes.parquet", "saved", "json.csv", "pandas.csv", "nested", *saved):
        prompts = list(iter(opened(train=str(tmp_path / path)).next, None))
        assert {tuple(decode(i.data).tobytes() for i in p.images) for p in prompts} == {
            (decode(A).tobytes(), decode(B).tobytes())
        }, path
        assert not any(prompt.columns for prompt in prompts), "or the images would travel twice"


def test_the_models_placeholder_in_a_users_text_is_no_image(opened):
    data = opened(
        [{"prompt": user("<|image_pad|> or <image>:", {"type": "image", "url": URL}, "<|image_pad|>")}]
    )
    prompt = data.next()
    (image,) = prompt.images
    assert (prompt.token_ids == PLACEHOLDER).sum() == 2 + image.length == 11
    around = data.info.tokenizer.decode(prompt.token_ids[[image.start - 1, image.stop]])
    assert around == "<|vision_start|><|vision_end|>"


def test_text_that_is_templated_already_and_text_without_a_template(opened):
    written = "<|vision_start|><|image_pad|><|vision_end|>"
    usual = opened([{"prompt": "Q<image>", "image": "a.png"}]).next().token_ids.tolist()
    data = opened([{"prompt": f"<s>u:Q{each}</s>a:", "image": "a.png"} for each in (written, "<image>", "")])
    assert [prompt.token_ids.tolist() for prompt in iter(data.next, None)] == [usual, usual]
    assert data.skipped == {"image_count": 1}
    plain = opened([{"prompt": "u:Q<image></s>a:", "image": "a.png"}], chat=False).next()
    assert plain.token_ids.tolist() == usual


def test_a_row_with_a_bad_image_is_skipped_with_a_count_and_its_row(opened, tmp_path):
    (tmp_path / "cut.png").write_bytes(A[:60])
    picture(0, 1, 900).save(tmp_path / "narrow.png")
    picture(0, 200, 200).save(tmp_path / "large.png")
    names = ["a.png", "gone.png", "cut.png", "large.png", "narrow.png", "https://example.invalid/a.png", None]
    rows = [{"prompt": "<image>Q", "image": name} for name in names] + [
        {"prompt": "<image>" * 2, "image": "a.png"}
    ]
    data = opened(rows, "images.max_pixels=10000")
    assert seen(data) == [("<image>Q", [A])]
    others = ("damaged", "too_large", "refused", "not_fetched", "count")
    assert data.skipped == {"image_missing": 2} | {f"image_{reason}": 1 for reason in others}
    with pytest.raises(Unusable, match=r"train\.jsonl:3: image 1 \('cut\.png'\): it is damaged"):
        data.sources[0].prompt(2)


@pytest.mark.parametrize("column", ["image", "photo", "prompt"])
def test_a_parquet_row_that_its_image_makes_too_large_is_skipped(opened, tmp_path, column):
    files = [A, A + os.urandom(17 * 2**20)]
    cells = {
        "image": [{"bytes": file} for file in files],
        "photo": files,
        "prompt": [user({"type": "image", "image": {"bytes": file}}, "Q") for file in files],
    }
    pq.write_table(pa.table({"prompt": ["Q", "R"], column: cells[column]}), tmp_path / "a.parquet")
    data = opened(train=str(tmp_path / "a.parquet"), image_column="photo" if column == "photo" else None)
    assert seen(data) == [("<image>Q", [A])] and data.skipped == {"image_too_large": 1}


def test_a_rows_text_cannot_pass_for_an_image_that_an_environment_gave(opened):
    data = opened([{"prompt": "Q", "image": "a.png"}, {"prompt": f"Q{given('b.png')}"}])
    assert seen(data) == [("<image>Q", [A])] and data.skipped == {"image_missing": 1}


@pytest.mark.parametrize("spoil", [Path.unlink, lambda file: file.write_text("<html>")])
def test_a_run_whose_images_all_go_bad_stops(opened, tmp_path, spoil):
    data = opened([{"prompt": "Q", "image": "a.png"}] * 3, epochs=None)
    spoil(tmp_path / "a.png")
    with pytest.raises(InputError, match="7 rows in a row are missing"):
        data.next()


def test_check_counts_tokens_and_takes_other_images_for_other_prompts(opened, tmp_path, capsys):
    (tmp_path / "c.png").write_bytes(png(3))
    rows = [{"prompt": "Q", "image": name} for name in ("a.png", "c.png", "b.png", "a.png")]
    held_out = write_rows(tmp_path / "test.jsonl", [{"prompt": "Q", "image": URL}, *rows[:2]])
    data = opened([rows[0], *rows[2:]], eval=held_out)
    prompts, skipped = read_held_out(data.config, data.info, "test")
    assert (len(prompts), skipped) == (2, {"duplicate": 1})
    check(
        data_config(tmp_path, None, model=data.config.model.name, train="train.jsonl", eval=held_out), False
    )
    report = capsys.readouterr().out
    assert "<|vision_start|>[an image, 9 tokens]<|vision_end|>Q" in report
    assert "3 images in 3 rows, of 9 to 12 tokens each" in report and "1 duplicates" in report
    assert "test: 2 prompts, 1 skipped as duplicate; 1 also in the training rows" in report


def test_a_column_called_image_stays_a_column_where_the_model_sees_none(opened, tiny_model):
    container, path = [{"prompt": "Q", "image": "python:3.12"}], [{"prompt": "Q", "image": "a.png"}]
    for data, warns in [
        (opened(container), False),
        (opened(path, "images.enabled=false"), False),
        (opened(path, model=tiny_model), True),
    ]:
        prompt = data.next()
        assert "image" in prompt.columns and not prompt.images and not data.config.images.wanted
        assert any("does not see them" in doubt for doubt in data.doubts) == warns


def test_rare_images_are_not_passed_over_in_silence(opened):
    rows = [{"prompt": "Q", "image": None} for _ in range(400)]
    rows[2]["image"] = "a.png"
    data = opened(rows)
    assert len(seen(data)) == 399 and data.skipped == {"image_unexpected": 1}


def test_settings_that_cannot_work_are_refused(opened, tiny_model, tmp_path):
    rows = [{"prompt": "Q", "photo": "a.png"}]
    assert seen(opened(rows, image_column="photo")) == [("<image>Q", [A])]
    for overrides, error in [
        (["images.enabled=true", f"model.name={tiny_model}"], "takes no images"),
        (["images.enabled=false", "images.train_tower=true"], "train_tower would have no effect"),
        (["images.processor={max_pixel: 9}"], "did you mean 'max_pixels'"),
        (["data.image_column=foto"], "there is no column 'foto'"),
    ]:
        with pytest.raises(InputError, match=error):
            opened(rows, *overrides)
    smol = make_vision_model(tmp_path / "smol")
    data = opened(rows, "images.processor={image_seq_len: 5}", model=smol)
    with pytest.raises(InputError, match=r"Check that images\.processor fits the vision tower"):
        Policy(data.config, data.info)


def test_the_processors_settings_reach_the_workers_and_the_memory_plan_counts_the_tower(opened):
    rows = [{"prompt": "Q", "image": "a.png"}]
    small = opened(rows, "images.processor={max_pixels: 256}")
    assert small.next().images[0].length == 4
    assert json.loads(small.info.files()["preprocessor_config.json"])["size"]["longest_edge"] == 256
    text, frozen, trained = (
        Layout(data.config, data.info, read_machine(1)).needs.learner(2048, False)
        for data in (opened(rows, "images.enabled=false"), small, opened(rows, "images.train_tower=true"))
    )
    assert "images" not in text and 0 < frozen["images"] < trained["images"]
    assert text["optimiser"] == frozen["optimiser"] < trained["optimiser"]


def test_the_memory_plan_has_each_ranks_caches_on_the_host_and_all_that_vllm_encodes_at_once(opened):
    data = opened([{"prompt": "Q", "image": "a.png"}], "images.train_tower=true")
    one, two = (
        Layout(data.config, data.info, Machine((Card("H100", 80 * 2**30),) * 3, 2**40, ranks, 1)).needs
        for ranks in (1, 2)
    )
    assert two.learner(2048, False)["host copy"] - one.learner(2048, False)["host copy"] == 1.25 * 2**30
    assert one.learner(2048, False)["images"] < 2**30
    assert one.generator(1)["images"] == 16384 * sum(tower_bytes(data.info.config, 2, trained=False))


def test_a_run_that_began_without_images_resumes_without_them(opened, tmp_path):
    shown = opened([{"prompt": "Q", "image": "a.png"}]).config
    stored = build_config(shown.model_dump(exclude={"images"}), tmp_path)
    folder, info = RunFolder(tmp_path / "run"), load_model_info(shown.model)
    Journal(folder.journal).begin_file(Ledger(config=stored))
    recall_images(stored, info, folder)
    folder.close()
    assert not TrainingData(stored, info).next().images
    refuse_fixed_changes(stored, settled(stored, info))
    with pytest.raises(InputError, match=r"images\.enabled \(was False, now True\)"):
        refuse_fixed_changes(stored, shown)


def test_the_roles_import_no_image_library_and_name_the_extra():
    program = """
import sys
sys.modules["PIL"] = None
import actors.generator, actors.reward_worker, actors.scoring.child, learner.main, rollstream.dashboard.app
import actors.engines.transformers.engine, actors.engines.vllm.engine
from common.images.pictures import require_pillow
require_pillow()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "a run with images needs the `images` extra" in result.stderr.splitlines()[-1], result.stderr
