"""The supervised loss, against TRL's real `SFTTrainer.train()`, and mixed into other algorithms."""

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from learner.algorithms import make_algorithm
from learner.policy.model_info import load_model_info
from learner.policy.policy import Policy
from learner.trainer import train_step
from rollstream import load_config
from tests.support.chat_families import family_tokenizer
from tests.support.data_files import model_info
from tests.support.models import make_tiny_model
from tests.support.teaching import as_group, assistant, read_examples, user
from tests.support.toy_policy import ToyPolicy, assert_near, make_config, scored

CHATS = [
    [user("What is 2 + 2?"), assistant("It is 4."), user("And 3 + 3, café?"), assistant("Six, naïvely.")],
    [{"role": "system", "content": "Be brief."}, user("Hello"), assistant("Hi")],
    [user("What is 2 + 3?"), assistant("Two and three make five, as you can count on one hand.")],
]
ROWS = {
    "messages": [{"messages": chat} for chat in CHATS],
    "completions": [{"prompt": chat[:-1], "completion": chat[-1:]} for chat in CHATS],
}


def flat_gradient(parameters):
    return torch.cat([parameters[name].grad.flatten() for name in sorted(parameters)]).double()


def trls_step(model, tokenizer, rows, folder):
    gradients = []

    class ReadGradient(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            gradients.append(flat_gradient(dict(model.named_parameters())))

    arguments = SFTConfig(
        output_dir=str(folder),
        assistant_only_loss="messages" in rows[0],
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "max_grad_norm": 0},
        **{"max_steps": 1, "per_device_train_batch_size": len(rows), "logging_steps": 1},
        **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    )
    trainer = SFTTrainer(
        str(model),
        arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[ReadGradient()],
    )
    trainer.train()
    return gradients[0], trainer.state.log_history[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("template", "layout"),
    [
        ("smollm2", "messages"),
        ("smollm2", "completions"),
        ("qwen3_training", "messages"),
        ("llama3", "messages"),
    ],
)
def test_loss_and_gradient_equal_trls(tmp_path, template, layout):
    """Where the template has no generation marks, TRL puts one of its own with marks in its place."""
    tokenizer, stops = family_tokenizer(template)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stops[0])
    tokenizer.backend_tokenizer.post_processor = None  # these templates write any BOS themselves
    model = make_tiny_model(tmp_path / "model", vocab_size=len(tokenizer), eos_token_id=stops[0])
    tokenizer.save_pretrained(model)
    settings = "learner.max_grad_norm=null", "learner.micro_batch_tokens=200", "model.dtype=float32"
    info = load_model_info(make_config(model=model).model)
    config, prompts = read_examples(tmp_path, info, ROWS[layout], *settings, model=model)
    policy, gradients = Policy(config, info), []
    policy.before_update = lambda: gradients.append(flat_gradient(policy._parameters))

    ours = train_step(make_algorithm(config, info), policy, list(map(as_group, prompts)), 0, 0.0).metrics
    gradient, theirs = trls_step(model, tokenizer, ROWS[layout], tmp_path)
    gap = float((gradients[0] - gradient).norm() / gradient.norm())
    print(f"gradient {gap:.1e}, loss {abs(ours['loss'] - theirs['loss']):.1e}")
    assert gap < 1e-5
    assert_near(
        [ours["loss"], ours["sft/loss"], ours["sft/entropy"]], [theirs["loss"]] * 2 + [theirs["entropy"]]
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    "algorithm", [{}, {"name": "gdpo", "loss": "gspo"}, {"kl_weight": 0.3, "entropy_weight": 0.1}]
)
def test_a_mix_weighs_each_loss_by_its_share_of_the_groups(tmp_path, algorithm):
    info = model_info()
    alone, prompts = read_examples(tmp_path, info, ROWS["messages"][:1])
    example, sampled = as_group(prompts[0]), [scored([1, 0, 0.5]), scored([0, 2, 1], prompt=(3,))]
    of_rewards = make_config(**algorithm)
    sources = "data.train=[{path: a.jsonl}, {path: b.jsonl, supervised: true}]"
    mixed = load_config(of_rewards, sources, "algorithm.supervised_weight=0.5")

    def step(config, batch):
        policy = ToyPolicy(size=len(info.tokenizer), rows_per_pass=2)
        metrics = train_step(make_algorithm(config, info), policy, batch, 0, 0.0).metrics
        return policy.gradients[0], metrics

    (first, a), (second, b) = step(of_rewards, sampled), step(alone, [example])
    gradient, metrics = step(mixed, [sampled[0], example, sampled[1]])
    assert_near(gradient, 2 / 3 * first + 1 / 3 * 0.5 * second, 1e-12)
    assert_near(metrics["loss"], 2 / 3 * a["loss"] + 1 / 3 * 0.5 * b["loss"])
    assert (metrics["sft/loss"], metrics["entropy"]) == (b["sft/loss"], a["entropy"])
    assert_near(step(mixed, sampled)[0], first, 1e-12)
    assert_near(step(mixed, [example])[0], 0.5 * second, 1e-12)
    rule = make_algorithm(mixed, info)
    assert rule.has_signal(example) and rule.sample_metrics([*sampled, example]) == rule.sample_metrics(
        sampled
    )
