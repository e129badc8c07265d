"""Each page, followed as written. A tiny model stands in, and long runs are cut to a few steps."""

import importlib.metadata
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.docs.pages import ROOT, Reader, blocks
from tests.support.monitoring import undocumented
from tests.support.pipeline import read_lines


@pytest.fixture
def reader(tmp_path, tiny_model, redis_server):
    reader = Reader(tmp_path, tiny_model).use_redis(redis_server)
    yield reader
    reader.close()


def test_the_tutorial(reader):
    reader.follow("tutorial.md", "learner.steps=1", "evaluation.max_prompts=8")
    *_, check, run, use = reader.processes
    assert "train.csv: 548 rows; prompt from the template, answer from 'Count'" in check.stdout
    assert re.search(r"\n  right +1 +0 +0 +0\.\d+ +0\n", check.stdout)
    assert "'right' pays these as much as the row's own answer: the prompt repeated" in check.stdout
    assert len(check.stdout.partition("Warnings\n")[2].partition("\n\n")[0].splitlines()) == 1
    for line in ("Held out: test (8 prompts)", "pass@1", "Change in reward, prompt by prompt"):
        assert line in run.stdout
    assert use.stdout and "Ann has 15 books" not in use.stdout, "only the reply is printed"


def test_coming_from_trl(reader):
    # `load_dataset` takes a folder of the dataset's name before it asks the hub.
    rows = [
        {"prompt": [{"role": "user", "content": f"{n} + 1?"}], "solution": f"${n + 1}$"} for n in range(9)
    ]
    (data := reader.folder / "trl-lib/DeepMath-103K").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows), data / "train.parquet")
    reader.env |= {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(reader.folder / "cache"),
    }
    reader.follow("from-trl.md", "learner.steps=1", "sampling.max_new_tokens=8")
    [step] = read_lines(reader.folder / "runs/default/metrics.jsonl")
    assert (step["batch/groups"], step["rewards/accuracy_reward/mean"]) == (8, 0)
    assert {s["answer"] for s in read_lines(reader.folder / "runs/default/samples.jsonl")} < {
        row["solution"] for row in rows
    }
    assert (reader.folder / "runs/default/model/model.safetensors").exists()

    warnings = reader.processes[1].stdout.partition("Warnings")[2]
    assert "'brief' pays these as much" in warnings and "accuracy_reward" not in warnings
    [step] = read_lines(reader.folder / "runs/from-trl/metrics.jsonl")
    assert (step["rewards/accuracy_reward/mean"], step["rewards/brief/mean"], step["reward"]) == (0, 1, 0.5)
    assert 0 < step["words"] <= 8
    assert (reader.folder / "runs/from-trl/adapter/adapter_config.json").exists()


def test_the_port_of_trls_quick_start_is_no_longer_than_the_original():
    readme = importlib.metadata.metadata("trl").json["description"]
    original = re.search(r"### `GRPOTrainer`.*?```python\n(.*?)```", readme, re.S)[1]
    port = next(blocks(ROOT / "docs/from-trl.md")).text
    assert re.findall('"(.*?/.*?)"', original) == re.findall('"([^"]*/[^"]*)"', port), (
        "the same data and model"
    )
    assert port.count("\n") <= original.count("\n")
    assert len(re.findall(".+", port)) <= len(re.findall(".+", original))


def verl_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": question}],
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"index": index},
        }
        for index, (question, answer) in enumerate(rows)
    ]
    pq.write_table(pa.Table.from_pylist(table), path)


def test_coming_from_verl(reader):
    for name, numbers in {"train": range(8), "test": range(8, 10)}.items():
        verl_rows(reader.folder / f"gsm8k/{name}.parquet", [(f"{n} + 1?", str(n + 1)) for n in numbers])
    reader.follow("from-verl.md", "learner.steps=1", "learner.groups_per_step=4", "sampling.max_new_tokens=8")
    assert "'compute_score' pays nothing" not in reader.processes[0].stdout
    [step] = read_lines(reader.folder / "runs/from-verl/metrics.jsonl")
    assert step["rewards/compute_score/acc/mean"] == step["eval/test/rewards/compute_score/format/mean"] == 0

    replies = [{"completion": text, "answer": "1200"} for text in ("#### 1,200", "#### 5", "1200")]
    (reader.folder / "replies.jsonl").write_text("\n".join(map(json.dumps, replies)))
    printed = reader.command("rollstream score config.yaml replies.jsonl").stdout
    assert [json.loads(line)["compute_score"] for line in printed.splitlines()] == [1, 0.1, 0]


def test_evaluation(reader):
    reader.enter_new_project()
    reader.follow("evaluation.md", "evaluation.max_prompts=8", "sampling.max_new_tokens=2")
    assert len((reader.folder / "rates.jsonl").read_text().splitlines()) == 8 + 50
    scores = json.loads(reader.processes[-2].stdout)
    assert (scores["greedy"]["prompts"], scores["sampled"]["prompts"]) == (8, 50)
    assert {"pass@1", "pass@2", "pass@4/high"} < set(scores["sampled"])
    assert undocumented([f"eval/greedy/{name}" for name in scores["greedy"]], "Metrics") == []


def test_own_rules(reader):
    reader.enter_new_project()
    reader.follow("own-rules.md")
    printed = reader.processes[1].stdout
    assert "loss: mine.py:truncated(logps, sampler_logps, advantages, cap) gives a finite loss" in printed
    functions = [block.text for block in blocks(ROOT / "docs/own-rules.md") if block.language == "python"]
    (reader.folder / "mine.py").write_text("\n".join([*functions, "print('no part of the JSON')"]))
    others = "algorithm.advantage=mine.py:best_only learner.optimizer=mine.py:slow_norms"
    report = json.loads(reader.command(f"rollstream check config.yaml {others} --json").stdout)
    assert (list(report["own_rules"]), report["warnings"]) == (["advantage", "loss"], [])


def test_python_and_online_data(reader):
    reader.enter_new_project()
    reader.follow("python.md", "run.samples_per_step=100", "sampling.max_new_tokens=4")
    _, script, online, *_ = reader.processes
    assert "8 groups; the model is in" in script.stdout
    assert re.search(r"\n1 \S+\n2 \S+\n3 .*stopped: True\nthe model is in", script.stdout, re.S)
    for name in ("objects", "background"):
        assert (reader.folder / "runs" / name / "model/model.safetensors").exists()
    samples = reader.folder / "runs/online/samples.jsonl"
    online.wait_for(lambda: len(read_lines(samples)) == 6, "all six prompts were trained on")
    assert sorted(int(sample["answer"]) for sample in read_lines(samples)) == [28, 35, 42, 44, 46, 48]


def test_the_rewards_page(reader):
    (reader.folder / "config.yaml").write_text("data: {submitted: true}\nrewards: [math]")
    reader.follow("rewards.md")
    functions = [block.text for block in blocks(ROOT / "docs/rewards.md") if block.language == "python"]
    (reader.folder / "mine.py").write_text("\n".join(functions))
    line = "rollstream score config.yaml ready.jsonl 'rewards=[mine.py:polite, mine.py:compute_score]'"
    expected = {"polite": 0, "compute_score": 1, "compute_score/brief": 1}
    assert json.loads(reader.command(line).stdout) == expected


def test_the_tool_calling_example_trains(reader):
    call = '<think>.</think>\n<tool_call>\n{"name": "add", "parameters": {"a": 1}}\n</tool_call>'
    verl_rows(reader.folder / "calls.parquet", [(f"Add {n}", call) for n in range(2)])
    smaller = "learner.steps=1 learner.groups_per_step=2 sampling.max_new_tokens=8 model.dtype=float32"
    files = "data.train=calls.parquet data.eval=calls.parquet run.dir=run"
    reader.command(f"rollstream run '{ROOT}/examples/gdpo_tool_calling_lora.yaml' {smaller} {files}")
    [step] = read_lines(reader.folder / "run/metrics.jsonl")
    assert (step["rewards/tool_call/correctness/mean"], step["eval/test/pass@1"]) == (-3, 0)
