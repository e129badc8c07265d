"""LoRA: a young adapter in bfloat16, and peft's options."""

import contextlib

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from common.config.model import LoraConfig
from common.errors import InputError
from common.models.adapters import adapted_layers
from tests.families.test_transformers import check_family
from tests.support.families import FAMILIES, make_family
from tests.support.models import make_tiny_model
from tests.support.policies import KL, LORA, ON_EXPERTS, make_policy, mixed_rows, plain_results, train
from tests.support.sides import Sides
from tests.support.young_adapter import kept_by_sampler, make_base, take_first_step


@pytest.mark.parametrize(
    ("name", "lora"), [("qwen3", {}), ("qwen3_moe", ON_EXPERTS)], ids=["beside", "merged"]
)
def test_a_young_adapter_is_sampled_whole_in_bfloat16(tmp_path, name, lora):
    kept = kept_by_sampler(tmp_path, name, "transformers", **lora)
    assert 0.95 < kept < 1.1


def test_a_young_adapter_is_saved_whole_in_bfloat16(tmp_path):
    policy = make_policy(make_base(tmp_path / "base", "qwen3"), dtype="bfloat16", lora={"rank": 16})
    take_first_step(policy)
    policy.save_model(tmp_path / "model", tmp_path / "adapter")
    base, saved = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "model"))
    products, changes = [], []
    for name, layer in adapted_layers(policy._network.model).items():
        products.append(layer.get_delta_weight("default").detach().cpu().flatten())
        changes.append((saved[f"{name}.weight"].float() - base[f"{name}.weight"].float()).flatten())
    product, change = torch.cat(products), torch.cat(changes)
    assert {tensor.dtype for tensor in saved.values()} == {torch.bfloat16}
    assert 0.95 < change @ product / (product @ product) < 1.05


OPTIONS = {
    "rslora": ("llama", {"use_rslora": True}),
    "expression": ("llama", {"target_modules": r".*layers\.1\.self_attn\.[qv]_proj"}),
    "patterns": ("qwen3", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 40}}),
    "tied head": ("llama", {"modules_to_save": ["lm_head"]}),
    "embedding and norm": ("qwen3", {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "experts": ("qwen3_moe", ON_EXPERTS),
    "transposed experts": ("gpt_oss", ON_EXPERTS),
}


def log_probs_in_peft(model, rows):
    with torch.no_grad():
        return torch.cat([plain_results(model.eval(), each)[0] for each in rows])


@pytest.mark.parametrize(("name", "options"), OPTIONS.values(), ids=OPTIONS)
def test_with_each_option_sampler_learner_model_and_peft_agree(tmp_path, name, options):
    policy, rows = check_family(tmp_path, name, FAMILIES[name], LORA | options).policy, mixed_rows()
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model", attn_implementation="eager")
    expected = log_probs_in_peft(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), rows)
    torch.testing.assert_close(torch.cat(policy.score(rows)), expected, atol=1e-4, rtol=0)


def test_the_options_reach_the_layers(tmp_path):
    options = {"use_rslora": True, "rank_pattern": {"v_proj": 9}, "alpha_pattern": {"v_proj": 6}}
    lora = LORA | options | {"target_modules": r".*layers\.1\.self_attn\.[qv]_proj"}
    layers = adapted_layers(make_policy(make_family(tmp_path, "llama"), lora=lora)._network.model)
    assert {name: (layer.r["default"], layer.scaling["default"]) for name, layer in layers.items()} == {
        "model.layers.1.self_attn.q_proj": (4, 6.0),
        "model.layers.1.self_attn.v_proj": (9, 2.0),
    }


def test_a_router_that_is_a_linear_layer_gets_no_adapter_by_default(tmp_path):
    shape = {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
    names = adapted_layers(make_policy(make_tiny_model(tmp_path, "jamba", **shape), lora=LORA)._network.model)
    assert "model.layers.1.self_attn.q_proj" in names and not any("router" in name for name in names)


def save_pefts_adapter(folder, name, **options):
    """An adapter that peft alone has made, with weights that are not zero. Returns peft's model."""
    auto = AutoModelForImageTextToText if FAMILIES[name].outer else AutoModelForCausalLM
    base = auto.from_pretrained(make_family(folder / "model", name))
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(base, config)
    model.save_pretrained(folder / "start")
    return model


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gemma3", "qwen3_5"])
def test_training_goes_on_from_an_adapter_which_is_also_the_reference(tmp_path, name):
    rows, lora = mixed_rows(), {"adapter": str(tmp_path / "start")}
    expected = log_probs_in_peft(save_pefts_adapter(tmp_path, name, lora_dropout=0.1), rows)
    with contextlib.closing(Sides(tmp_path / "model", tmp_path / "generator", lora=lora)) as sides:
        assert sides.gaps().max() < 1e-4
    policy = make_policy(tmp_path / "model", lora=lora, algorithm=KL)
    torch.testing.assert_close(torch.cat(policy.score(rows)), expected, atol=1e-4, rtol=0)
    train(policy)
    assert (torch.cat(policy.score(rows)) - expected).abs().mean() > 0.01
    torch.testing.assert_close(torch.cat(policy.score(rows, reference=True)), expected, atol=1e-4, rtol=0)


def test_an_adapter_that_is_not_plain_lora_or_not_this_models_is_refused(tmp_path):
    lora = {"adapter": str(tmp_path / "start")}
    save_pefts_adapter(tmp_path, "llama", use_dora=True)
    with pytest.raises(InputError, match=r"model\.lora\.adapter: .*use_dora"):
        make_policy(tmp_path / "model", lora=lora)
    save_pefts_adapter(tmp_path, "llama")
    for shape in ({"num_hidden_layers": 3}, {"num_hidden_layers": 1}, {"hidden_size": 32}):
        with pytest.raises(InputError, match=r"model\.lora\.adapter: "):
            make_policy(make_family(tmp_path / "other", "llama", **shape), lora=lora)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"dropout": 0.05}, "generators sample without dropout"),
        ({"target_modules": "q_(proj"}, "not a regular expression"),
        ({"adapter": "someone/adapter", "rank": 8}, "rank would have no effect"),
    ],
)
def test_settings_that_cannot_be_exact_are_refused(settings, reason):
    with pytest.raises(ValueError, match=reason):
        LoraConfig(**settings)
