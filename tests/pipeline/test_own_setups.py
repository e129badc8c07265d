"""Set-ups from TRL and verl, unchanged, through real roles."""

import json
import shutil

from tests.support.data_files import write_rows
from tests.support.models import make_model_with_vision_tower, make_tiny_model

VERL = """
import signal
from common import digit_share

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    signal.signal(signal.SIGALRM, lambda *_: None)  # as checkers with a time-out do
    assert data_source == "openai/gsm8k"
    whole_row = extra_info["answer"].replace(",", "").endswith(f"#### {ground_truth}")
    return {"score": digit_share(solution_str), "whole_row": whole_row, "pred": solution_str[-3:]}
"""
HELPER = "def digit_share(text):\n    return sum(map(str.isdigit, text)) / 8\n"


def rise(pipeline):
    values = [step["reward"] for step in pipeline.metrics()]
    return (sum(values[-3:]) - sum(values[:3])) / 3


def test_verls_parquet_file_trains_with_its_compute_score(pipeline, shared_data, tiny_model):
    (pipeline.folder / "score.py").write_text(VERL)
    (pipeline.folder / "common.py").write_text(HELPER)
    pipeline.configure(
        model={"name": str(tiny_model)},
        data={"train": str(shared_data / "verl_gsm8k_test.parquet"), "max_prompt_tokens": 256},
        rewards=[{"use": "score.py:compute_score"}],
        algorithm={"max_staleness": 1},
        learner={"steps": 15, "learning_rate": 1e-2},
    ).train()
    assert {step["rewards/compute_score/whole_row/mean"] for step in pipeline.metrics()} == {1}
    assert rise(pipeline) > 0.2
    summary, sample = pipeline.summary(), pipeline.samples()[0]
    assert (summary["ledger"]["trained"], summary["ledger"]["dropped"]) == (60, {})
    assert summary["skipped_rows"]["too_long"] > 0
    assert (sample["prompt"][0]["role"], len(sample["extras"]["compute_score/pred"])) == ("user", 8)


def test_a_function_imported_from_trl_trains(pipeline):
    (pipeline.folder / "mine.py").write_text(
        "from trl.rewards import get_soft_overlong_punishment\n"
        "overlong = get_soft_overlong_punishment(max_completion_len=8, soft_punish_cache=8)\n"
    )
    pipeline.configure(
        rewards=[{"use": "mine.py:overlong"}],
        algorithm={"max_staleness": 1},
        learner={"steps": 10, "learning_rate": 1e-2},
    ).train()
    assert rise(pipeline) > 0.2


def test_no_long_row_reaches_a_generator_and_each_row_keeps_its_own_keys(pipeline, tmp_path):
    model = make_tiny_model(tmp_path / "short", max_position_embeddings=128)
    template = len("u:a:") + 2
    rows = [{"prompt": "x" * (length - template)} for length in (96, 97, 500)]
    rows += [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    rows[0]["kwargs"], rows[3]["kwargs"] = {"min_words": 5}, {"keyword": "tea"}
    write_rows(pipeline.folder / "train.jsonl", rows)
    (pipeline.folder / "keys.py").write_text("def keys(completions, kwargs): return list(map(len, kwargs))")
    pipeline.configure(
        model={"name": str(model)},
        data={"max_prompt_tokens": 1024},
        rewards=[{"use": "keys.py:keys"}],
        sampling={"group_size": 2, "max_new_tokens": 32},
        learner={"steps": None},
    ).train()
    summary = pipeline.summary()
    assert (summary["ledger"]["trained"], summary["skipped_rows"]) == (2, {"too_long": 4})
    assert [sample["rewards"] for sample in pipeline.samples()] == [{"keys": [1, 1]}] * 2

    refused = pipeline.learner("sampling.max_new_tokens=33", "run.dir=other").finish(status=2)
    assert "no row of train.jsonl can be used" in refused.stderr


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_model_with_its_own_code_trains(pipeline):
    model = shutil.copytree(pipeline.settings["model"]["name"], pipeline.folder / "own_model")
    (model / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((model / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    pipeline.env["HF_MODULES_CACHE"] = str(pipeline.folder / "modules")
    pipeline.configure(
        model={"name": str(model), "options": {"trust_remote_code": True}}, learner={"steps": 1}
    )
    pipeline.reward_worker()
    generator, learner = pipeline.start("generator", forked=False), pipeline.learner(forked=False)
    generator.wait_for_event("ready")
    learner.finish()
    assert pipeline.metrics()[0]["sampling/sampling_logp_difference/max"] < 1e-4
    assert (pipeline.run_dir / "model" / "own.py").exists()


def test_a_model_with_a_vision_tower_trains_on_text(pipeline):
    model = make_model_with_vision_tower(pipeline.folder / "sighted")
    pipeline.configure(
        model={"name": str(model)},
        rewards=[{"use": "rewards.py:noise"}],
        algorithm={"max_staleness": 0},
        learner={"steps": 2, "learning_rate": 1e-2},
    ).train()
    first, second = pipeline.metrics()
    assert first["grad_norm"] > 0 and second["sampling/sampling_logp_difference/max"] < 1e-4


def test_a_reward_is_told_the_steps_that_the_epochs_will_take(pipeline):
    source = "def plan(completions, trainer_state, **_): return [trainer_state.max_steps] * len(completions)"
    (pipeline.folder / "plan.py").write_text(source)
    pipeline.write_rows("train.jsonl", range(10))
    pipeline.configure(rewards=[{"use": "plan.py:plan"}], learner={"steps": None}).train()
    assert [line["reward"] for line in pipeline.metrics()] == [3, 3, 3]
