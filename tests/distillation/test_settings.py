"""Settings of teachers and supervised sources, what is checked at the start, and where teachers run."""

import re

import numpy as np
import pytest

from common.config import Config, build_config, dump_config, load_config
from common.errors import InputError
from common.messages import Group
from common.teaching import TEACHER_LOGPS, Teaching
from learner.data.training import TrainingData
from learner.flow.validation import group_fault
from learner.monitoring.bottleneck import cause_of_wait
from learner.policy.model_info import load_model_info
from learner.rewind.collapse import Trend
from learner.storage.changes import refuse_fixed_changes
from learner.teaching.check import check_teachers
from rollstream.launch.shares import engines, share
from tests.support.data_files import data_config, model_info
from tests.support.groups import completion, task
from tests.support.models import DIGITS_AND_LETTERS, make_tiny_model
from tests.support.teaching import assistant, user

pytestmark = pytest.mark.quick

MIX = "data.train=[a.jsonl,{path: b.jsonl, supervised: true}]"
DISTILL, SFT, BIG = "algorithm.name=distill", "algorithm.name=sft", "teacher=org/big"


def settings(folder, *overrides):
    return build_config(
        {"model": "org/small", "data": {"train": "a.jsonl"}, "rewards": "math"}, folder, overrides
    )


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([DISTILL], "distill needs a teacher for data.train.0"),
        ([DISTILL, "data.train=[{path: a.jsonl, teacher: org/big},b.jsonl]"], "teacher for data.train.1"),
        ([DISTILL, "data.train.teacher=org/big", "data.submitted=true"], "teacher for data.submitted"),
        ([DISTILL, "teacher={}"], "teacher needs a name, or a hint_column"),
        ([DISTILL, BIG, "teacher.weight=0"], "would learn nothing"),
        ([DISTILL, BIG, "algorithm.dynamic_sampling=true"], "distill trains on no reward"),
        ([DISTILL, BIG, "data.curriculum={}"], "learns from those as well"),
        ([DISTILL, BIG, "teacher.vllm.quantization=fp8"], "'quantization' is not supported"),
        ([DISTILL, BIG, "teacher.options.rope_theta=5"], "options.rope_theta is not supported"),
        ([DISTILL, "teacher.hint_column=work", "teacher.replicas=2"], "the learner itself runs"),
        ([DISTILL, "teacher.hint_column=work", "teacher.hint_template=Use {hint}"], "needs both"),
        ([DISTILL, "teacher.hint_column=work", "environment.tools=[a.py:f]"], "cannot have a hint_column"),
        ([BIG, "algorithm.name=jepo"], "takes no teacher"),
        ([BIG, SFT], "sft samples nothing"),
        ([MIX, "data.train.1.teacher=org/big"], "its rows are examples"),
        ([SFT, "algorithm.kl_weight=0.1"], "sft minimises the cross-entropy"),
        ([SFT, "data.curriculum={}"], "learns from those as well"),
        (["data.train.supervised=true"], "set algorithm.name to sft"),
        (["algorithm.supervised_weight=2"], "no source is supervised"),
        ([MIX, "algorithm.name=priorzero", "environment=a.py:Game"], "takes no supervised source"),
    ],
)
def test_contradictions_are_refused(tmp_path, overrides, words):
    with pytest.raises(InputError, match=re.escape(words)):
        settings(tmp_path, *overrides)


@pytest.mark.parametrize(
    ("overrides", "roles"),
    [
        ([SFT], ""),
        ([SFT, "data.eval=b.jsonl", "rewards=[]"], ""),
        ([SFT, "data.eval=b.jsonl"], "generator reward"),
        ([MIX], "generator reward"),
        ([DISTILL, "teacher.hint_column=work", "sampling.group_size=1"], "generator reward"),
        ([DISTILL, BIG, MIX, "rewards=[]"], "generator reward teacher"),
        (["data.train.teacher=org/big"], "generator reward teacher"),
    ],
)
def test_a_run_has_the_roles_that_it_needs_and_its_settings_load_again(tmp_path, overrides, roles):
    config = settings(tmp_path, *overrides)
    assert config.roles == roles.split()
    assert engines(config) == [""] * ("generator" in roles) + list(config.teachers)
    (tmp_path / "again.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "again.yaml") == config == Config.model_validate(config.model_dump())


def test_a_resume_may_change_the_teachers_weight_but_not_the_teacher(tmp_path):
    before = settings(tmp_path, BIG)
    refuse_fixed_changes(before, settings(tmp_path, BIG, "teacher.weight=0", "teacher.replicas=3"))
    for after in (settings(tmp_path), settings(tmp_path, "teacher=org/other")):
        with pytest.raises(InputError, match=r"another teacher\.name"):
            refuse_fixed_changes(before, after)


@pytest.mark.parametrize(
    ("teacher", "words"),
    [
        (
            {"alphabet": DIGITS_AND_LETTERS},
            "it has 43 tokens and the student 258, and the id 2 is '0' for it",
        ),
        ({"vocab_size": 200}, "has embeddings for 200 tokens"),
        ({"max_position_embeddings": 100}, "has a context of 100 tokens"),
        ({"vocab_size": 320, "family": "qwen3"}, None),
    ],
)
def test_a_teacher_must_read_the_students_tokens(tmp_path, tiny_model, teacher, words):
    folder = make_tiny_model(tmp_path / "big", **teacher)
    config = settings(tmp_path, f"model={tiny_model}", f"data.train.teacher={folder}")
    if words is None:
        assert list(check_teachers(config, load_model_info(config.model))) == list(config.teachers)
        return
    with pytest.raises(InputError, match=words):
        check_teachers(config, load_model_info(config.model))


def test_the_hint_goes_into_the_last_user_message_of_the_teachers_prompt_alone(tmp_path):
    rows = [
        {"prompt": [user("a"), assistant("b"), user("{hint}?")], "work": "{prompt}"},
        {"prompt": "c", "work": ""},
    ]
    hint = "teacher={hint_column: work, hint_template: '{prompt} Use {hint}.'}"
    data = TrainingData(data_config(tmp_path, rows, hint), info := model_info())
    [prompt] = iter(data.next, None)
    assert info.tokenizer.decode(prompt.token_ids) == "<s>u:a</s>a:b</s>u:{hint}?</s>a:"
    assert info.tokenizer.decode(prompt.teaching.hinted) == "<s>u:a</s>a:b</s>u:{hint}? Use {prompt}.</s>a:"
    assert data.skipped == {"no_hint": 1}
    with pytest.raises(InputError, match="the column 'typo' is empty or missing"):
        TrainingData(data_config(tmp_path, rows, "teacher.hint_column=typo"), info)


@pytest.mark.parametrize(
    ("logps", "is_sound"),
    [
        (np.float32([-1, 0]), True),
        (None, False),
        (np.float32([-1, np.nan]), False),
        (np.float32([1, -1]), False),
    ],
)
def test_a_group_without_the_teachers_log_probs_is_not_trained(logps, is_sound):
    asked, answer = task(1, group_size=1), completion()
    asked = asked.model_copy(
        update={"prompt": asked.prompt.model_copy(update={"teaching": Teaching(teacher="big")})}
    )
    answer.segments[0].arrays.update({} if logps is None else {TEACHER_LOGPS: logps})
    assert (group_fault(Group(task=asked, completions=[answer]), asked, 10, 0) is None) == is_sound


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected", "planned"),
    [
        ("a", [], "a a* a*", ("a", "2")),
        ("ab", [], "a a* b", ("a", "1")),
        ("abc", [], "a b c", ("a,b", "1")),
        ("ab", ["teacher.replicas=2"], "a a* b@0.450 b@0.450", ("a", "1")),
        ("abcd", ["teacher.vllm.tensor_parallel_size=2"], "a b c,d", ("a,b", "1")),
    ],
)
def test_a_teacher_gets_gpus_of_its_own_where_there_are_any(tmp_path, gpus, overrides, expected, planned):
    shares = share(settings(tmp_path, BIG, *overrides), 8, list(gpus))
    places = [
        each["CUDA_VISIBLE_DEVICES"]
        + "*" * ("ROLLSTREAM_BESIDE_LEARNER" in each)
        + (f"@{part}" if (part := each.get("ROLLSTREAM_GPU_SHARE")) else "")
        for each in shares
    ]
    assert places == expected.split()
    assert (shares[0]["ROLLSTREAM_HOST_GPUS"], shares[0]["ROLLSTREAM_LOCAL_GENERATORS"]) == planned


def test_training_on_examples_has_every_core_although_a_generator_evaluates(tmp_path, monkeypatch):
    for name in ("OMP_NUM_THREADS", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    shares = share(settings(tmp_path, SFT, "data.eval=b.jsonl"), 16, [])
    assert [(each["OMP_NUM_THREADS"], each.get("OMP_WAIT_POLICY")) for each in shares] == [("16", None)] * 2


def test_groups_that_pile_up_before_a_teacher_make_it_the_bottleneck():
    queues = {"tasks": {"waiting": 1, "taken": 1}, "teacher-big-1a2b3c": {"waiting": 5, "taken": 1}}
    assert cause_of_wait(8, False, queues) == "teacher"


@pytest.mark.parametrize("metric", ["sft/loss", "distill/kl"])
def test_the_guard_takes_a_rising_loss_for_a_collapse_and_a_falling_one_for_progress(metric):
    trend = Trend(metric, window=3)
    for step, value in enumerate([3.0] * 6 + [1.0] * 40, 1):
        trend.add({"step": step, metric: value})
        assert not trend.collapse
    for step in range(47, 50):
        trend.add({"step": step, metric: 9.0})
    assert f"{metric} rose from 1 to 9" in trend.collapse
