"""A device that holds only so many tokens. Under torchrun, the second of two ranks has one."""

import sys

import torch

from tests.support.policies import gradients, make_policy, mixed_rows, weighted_loss


def limit_memory(policy, tokens, when, with_checkpointing=None):
    """A larger pass fails in its first layer: going backward, after the last layer has added its gradient."""
    network = policy._network

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def watch(layer, inputs, output):
        if output.shape[:2].numel() > ((network.checkpointing and with_checkpointing) or tokens):
            output.register_hook(fail) if when == "backward" else fail()

    network.layers[0].register_forward_hook(watch)


if __name__ == "__main__":
    rows = [*mixed_rows(0), *mixed_rows(1)]
    for sharding in ("ddp", "fsdp"):
        roomy, small = (make_policy(sys.argv[1], sharding=sharding) for _ in range(2))
        if small.rank == 1:
            limit_memory(small, 150, "backward")
        for policy in (roomy, small):
            policy.backward(rows, weighted_loss(rows))
            policy._ranks.add_up(
                [weight.grad for weight in policy._parameters.values()] * (sharding == "ddp")
            )
        torch.testing.assert_close(gradients(small), gradients(roomy), atol=1e-5, rtol=1e-4)
        print("the same gradient", flush=True)
