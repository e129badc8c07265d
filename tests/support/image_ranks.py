"""Steps on batches in which one rank has images and the other has none. Run it under torchrun."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from common.config.images import ImagesConfig
from learner.policy.image_support import use_images
from learner.policy.model_info import load_model_info
from learner.policy.policy import Policy
from tests.support.images import mixed_prompts, sequence_of
from tests.support.policies import KL, LORA, policy_config, row, weighted_loss

# The sharding, whether the tower is trained, and other settings.
CASES = {
    "ddp": ("ddp", True, {}),
    "fsdp": ("fsdp", True, {}),
    "fsdp-bfloat16-lora": ("fsdp", False, {"dtype": "bfloat16", "lora": LORA}),
}


def story(root, case):
    sharding, train_tower, settings = CASES[case]
    config = policy_config(root / "model", algorithm=KL, micro_batch_tokens=40, sharding=sharding, **settings)
    config = config.model_copy(update={"images": ImagesConfig(train_tower=train_tower)})
    info = load_model_info(config.model)
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        use_images(config, info)  # as the first rank does when it finds images in the data
    policy = Policy(config, info)
    shown = [sequence_of(prompt, [70, 71, 72]) for prompt in mixed_prompts(config, info)]
    text, seen = row([200] * 150, [70, 71, 72]), []
    for rows in ([shown[1], shown[3], text], [text], shown):
        seen += [each.logps for each in policy.backward(rows, weighted_loss(rows))]
        seen.append(torch.tensor([policy.update(1e-4)]))
    return policy.rank, torch.cat([*seen, *policy.score(shown), *policy.score(shown, reference=True)])


if __name__ == "__main__":
    for case in CASES:
        rank, seen = story(root := Path(sys.argv[1]), case)
        save_file({"seen": seen}, root / f"{case}-{rank}.safetensors")
    torch.distributed.destroy_process_group()
