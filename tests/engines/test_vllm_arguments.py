"""vLLM's engine arguments, for a CPU and for cards that are only described."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from actors.engines.vllm.arguments import Card, engine_arguments
from actors.engines.vllm.process import child_environment
from common.engine_memory import state_bytes
from common.errors import InputError
from common.weights.format import WEIGHTS_FILE
from tests.support.engines import CONTEXT, HYBRID, engine_start
from tests.support.models import make_tiny_model

GIB = 2**30
H100 = Card(memory=80 * GIB, batched_tokens=16384)


@pytest.fixture(autouse=True)
def own_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.delenv("ROLLSTREAM_GPU_SHARE", raising=False)


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    """Its real shapes, in a sparse file that takes no room."""
    folder = tmp_path_factory.mktemp("qwen3-8b")
    shape = {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    }
    config = AutoConfig.for_model("qwen3", **shape)
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    entries, end = {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + 2 * math.prod(tensor.shape)]
        entries[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": offsets}
    header = json.dumps(entries).encode()
    with (folder / WEIGHTS_FILE).open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    return folder


def arguments(folder, card=H100, **settings):
    return engine_arguments(engine_start(folder, dtype="bfloat16", **settings), folder / WEIGHTS_FILE, card)


def test_other_options_pass_through_and_beat_the_defaults(tiny_model):
    options = {"tensor_parallel_size": 2, "enforce_eager": False, "block_size": 64}
    found = arguments(tiny_model, None, vllm=options, options={"trust_remote_code": True})
    assert found.items() >= {**options, "trust_remote_code": True, "max_model_len": CONTEXT}.items()


def test_vllm_is_left_to_compile_on_a_gpu_and_is_eager_on_a_cpu(tiny_model):
    assert not {"enforce_eager", "compilation_config", "optimization_level"} & arguments(tiny_model).keys()
    assert arguments(tiny_model, None)["enforce_eager"] is True


def test_a_vision_tower_is_left_out(tiny_model):
    assert arguments(tiny_model)["language_model_only"] is True


def test_a_shared_gpu_limits_vllms_memory(tiny_model, monkeypatch):
    assert arguments(tiny_model)["gpu_memory_utilization"] == 0.9
    monkeypatch.setenv("ROLLSTREAM_GPU_SHARE", "0.3")
    assert arguments(tiny_model)["gpu_memory_utilization"] == 0.3
    monkeypatch.setenv("ROLLSTREAM_GPU_SHARE", "")  # as an empty line in Compose's .env leaves it
    assert arguments(tiny_model)["gpu_memory_utilization"] == 0.9
    monkeypatch.setenv("ROLLSTREAM_GPU_SHARE", "30%")
    with pytest.raises(InputError, match="ROLLSTREAM_GPU_SHARE"):
        arguments(tiny_model)


def test_a_teacher_leaves_room_for_the_logits_of_every_token_in_a_batch(qwen3_8b):
    start = engine_start(qwen3_8b, dtype="bfloat16", vllm={"max_num_batched_tokens": 1024})
    generator, teacher = (
        engine_arguments(replace(start, frozen=frozen), qwen3_8b / WEIGHTS_FILE, H100)[
            "kv_cache_memory_bytes"
        ]
        for frozen in (False, True)
    )
    assert GIB < generator - teacher < 2 * GIB


def test_the_cache_gets_what_the_weights_and_a_step_leave_of_the_share(qwen3_8b, monkeypatch):
    weights = (qwen3_8b / WEIGHTS_FILE).stat().st_size
    assert weights == pytest.approx(2 * 8.19e9, rel=0.01)
    alone = arguments(qwen3_8b)["kv_cache_memory_bytes"]
    assert 3 * GIB < 72 * GIB - weights - alone < 7 * GIB
    split = arguments(qwen3_8b, vllm={"tensor_parallel_size": 2})["kv_cache_memory_bytes"]
    assert weights / 2 < split - alone < weights / 2 + GIB
    monkeypatch.setenv("ROLLSTREAM_GPU_SHARE", "0.45")
    assert alone - arguments(qwen3_8b)["kv_cache_memory_bytes"] == pytest.approx(36 * GIB)


def test_a_model_with_recurrent_layers_takes_as_many_completions_as_its_cache_has_states_for(tmp_path):
    hybrid, small = make_tiny_model(tmp_path, "lfm2", **HYBRID), {"kv_cache_memory_bytes": 2**23}
    assert arguments(hybrid)["max_num_seqs"] == 256
    assert (
        20
        < arguments(hybrid, vllm=small)["max_num_seqs"]
        < 2**23 / state_bytes(AutoConfig.from_pretrained(hybrid))
    )
    assert arguments(hybrid, vllm=small, max_completions=200)["max_num_seqs"] == 200
    assert not arguments(hybrid, card=None)["enable_prefix_caching"]


def test_a_share_that_cannot_hold_the_model_is_refused(qwen3_8b, monkeypatch):
    monkeypatch.setenv("ROLLSTREAM_GPU_SHARE", "0.2")
    with pytest.raises(InputError, match=r"needs about 2\d\.\d GiB.*is 16\.0 GiB.*ROLLSTREAM_GPU_SHARE"):
        arguments(qwen3_8b)
    assert "kv_cache_memory_bytes" not in arguments(qwen3_8b, vllm={"gpu_memory_utilization": 0.2})


def test_the_users_sizes_win_on_a_gpu(tiny_model):
    options = {"kv_cache_memory_bytes": 123, "max_num_batched_tokens": 512, "gpu_memory_utilization": 0.5}
    assert arguments(tiny_model, vllm=options).items() >= options.items()
    assert "kv_cache_memory_bytes" not in arguments(tiny_model, vllm={"num_gpu_blocks_override": 9})


def test_vllm_sizes_the_cache_of_a_card_whose_memory_is_unknown(tiny_model):
    assert "kv_cache_memory_bytes" not in arguments(tiny_model, Card(None, 8192))


def test_a_step_has_the_cards_number_of_tokens_unless_no_batch_could_fill_it(tiny_model):
    assert arguments(tiny_model)["max_num_batched_tokens"] == 16384
    assert arguments(tiny_model, max_completions=4)["max_num_batched_tokens"] == 4 * CONTEXT


def test_a_model_that_compiles_has_one_path_from_whichever_folder_it_comes(tiny_model, tmp_path):
    folders = [shutil.copytree(tiny_model, tmp_path / name) for name in "abc"]
    (folders[2] / "modeling_own.py").write_text("changed = True")
    first, second, other = (arguments(folder) for folder in folders)
    assert first["model"] == second["model"] != other["model"]
    assert {path.name for path in Path(other["model"]).iterdir()} == {"config.json", "modeling_own.py"}
    assert second["model_loader_extra_config"] == {"file": str(folders[1] / WEIGHTS_FILE)}


def test_vllm_listens_on_loopback_unless_it_spans_machines():
    assert child_environment("cuda", {}) == {"VLLM_HOST_IP": "127.0.0.1"}
    assert child_environment("cuda", {"nnodes": 2}) == {}
    assert child_environment("cuda", {"distributed_executor_backend": "ray"}) == {}
