"""The world model through the real roles, with the features that it must work with."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.support import vault
from tests.support.faults import same_bits
from tests.support.models import make_tiny_encoder, make_tiny_model
from tests.support.monitoring import undocumented
from tests.support.pairs import STEPS, Run, check_evaluation, check_model, configure, train
from tests.support.seams import after

WARM_UP = 1


def configure_world_model(pipeline, run, **environment):
    model = make_tiny_model(pipeline.folder / "model")
    encoder = make_tiny_encoder(pipeline.folder / "encoder")
    world_model = {"encoder": str(encoder), "width": 16, "warmup_steps": WARM_UP, "updates_per_step": 2}
    return configure(pipeline, run).configure(
        model={"name": str(model)},
        data={"max_prompt_tokens": 256},
        environment=environment,
        sampling={"group_size": 2},
        algorithm={"priorzero": {"world_model": world_model, "compare": ["search", "uniform_search"]}},
        learner={"keep_checkpoints": STEPS},
    )


def check_steps(pipeline, learner, generator):
    metrics = pipeline.metrics()
    assert [m["world_model/warming_up"] for m in metrics] == [1] * WARM_UP + [0] * (STEPS - WARM_UP)
    assert [m.get("grad_norm", 0) > 0 for m in metrics] == [False] * WARM_UP + [True] * (STEPS - WARM_UP)
    assert metrics[WARM_UP]["kl"] < 1e-6 < metrics[-1]["kl"]
    assert max(m["sampling/sampling_logp_difference/mean"] for m in metrics[WARM_UP:]) < 1e-4
    turns = [
        sum(len(e["turns"]) for s in pipeline.samples() if s["step"] <= m["step"] for e in s["episodes"])
        for m in metrics
    ]
    assert [m["world_model/buffer_turns"] for m in metrics] == turns
    assert all(m[f"perf/{part}_s_per_turn"] > 0 for m in metrics for part in ("prior", "encoder", "search"))
    logged = {key.replace("/uniform_search/", "/").replace("/search/", "/") for m in metrics for key in m}
    assert undocumented(logged, "Metrics") == []
    assert not learner.events("nothing is being trained on")
    assert generator.events("the run is finished")[0]["digest"] == learner.events("finished")[0]["digest"]
    assert [event["version"] for event in generator.events("sampler and learner agree")] == [0, WARM_UP + 1]


def keep_what_the_search_uses():
    @after("searcher.load")
    def _(searcher):
        save_file(searcher._imagination.network.state_dict(), "searched-in.safetensors")


def test_killed_rewound_and_sharded_it_ends_as_its_journals_unbroken_replay_and_then_plays(pipeline):
    run = Run("priorzero", lora=True, ranks="fsdp", evaluation=True, kill=True, rewind=True)
    shutil.copy(vault.__file__, pipeline.folder)
    configure_world_model(pipeline, run, use="vault.py:Vault", max_turns=4)
    start_generator = pipeline.generator
    pipeline.generator = lambda: start_generator(faults=[keep_what_the_search_uses])
    learner, generator = train(pipeline, run)
    check_steps(pipeline, learner, generator)
    check_model(pipeline, run)
    check_evaluation(pipeline, run)
    for player in ("", "search/", "uniform_search/"):  # before, during and after
        lines = [m for m in pipeline.metrics() if f"eval/test/{player}world_model/reward_error" in m]
        assert {0, STEPS} <= {m[f"eval/test/{player}step"] for m in lines}
    saved = pipeline.run_dir / "model/models/world_model.safetensors"
    assert same_bits(saved, pipeline.folder / "searched-in.safetensors")

    last = Path(f"checkpoints/step-{STEPS:08}")
    (pipeline.run_dir / "checkpoints").rename(pipeline.folder / "checkpoints")
    (resumed,) = pipeline.learner().finish().events("resumed")
    assert (resumed["checkpoint"], resumed["replayed_steps"]) == (0, STEPS)
    for name in ("policy-00000.safetensors", "world_model.safetensors"):
        assert same_bits(pipeline.folder / last / name, pipeline.run_dir / last / name)
    assert any(key.startswith("adam") for key in load_file(pipeline.run_dir / last / name))

    pipeline.start("export", last, "exported").finish()
    assert same_bits(saved, pipeline.folder / "exported/models/world_model.safetensors")
    shutil.rmtree(pipeline.folder / "encoder")  # the saved model has all that it needs
    for options in (["--episodes", 2], ["--no-search", "--model", "exported"]):
        shown = pipeline.start("play", "config.yaml", *options).finish().stdout
        assert shown.count("The vault has a") == shown.count("\nReturn: ") == (2 if 2 in options else 1)
        assert "\n> take the" in shown and "Mean return: " in shown
    assert "has no world model" in pipeline.start("play", "config.yaml", "--model", "model").finish(2).stderr


@pytest.mark.vllm
def test_it_trains_against_an_openenv_server_on_vllm(pipeline, openenv_url):
    run = Run("priorzero", "vllm", kill=True, url=True, own=True)
    args = {
        "url": openenv_url,
        "action_field": "amount",
        "observation_field": "text",
        "valid_actions": "amounts",
    }
    configure_world_model(pipeline, run, use="openenv", args=args, max_turns=3, max_episodes=2)
    (pipeline.folder / "train.jsonl").write_text(json.dumps({"prompt": "add", "options": {"goal": 3}}) + "\n")
    pipeline.env["no_proxy"] = "*"
    check_steps(pipeline, *train(pipeline, run))
    check_model(pipeline, run)
    episodes = [episode for sample in pipeline.samples() for episode in sample["episodes"]]
    assert {episode["ending"] for episode in episodes} == {"done", "turn_limit"}
    for first, second, *_ in (episode["turns"] for episode in episodes):
        assert [{each["action"] for each in turn["search"]} for turn in (first, second)] == [
            {"1", "2"},
            {"1", "2", "3"},
        ]
