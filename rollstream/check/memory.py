"""The memory plan as `rollstream check` reports it."""

from dataclasses import replace
from typing import Any

from learner.policy.memory_plan.choice import PLANNED, Layout, plan_memory
from learner.policy.memory_plan.needs import HOST_COPY, on_device
from learner.policy.memory_plan.refusal import refuse_what_cannot_fit


def estimate_memory(layout: Layout, prompt_tokens: int) -> dict[str, dict[str, int]]:
    """Bytes by role and part under the plan, for one rank and one generator, with prompts of this length."""
    plan, machine = plan_memory(layout), layout.machine
    needs = replace(layout.needs, prompt=prompt_tokens)
    generator = needs.generator(needs.completions)
    # An engine samples fewer completions at once if its cache cannot hold them all.
    learner = layout.learner(plan.micro_batch_tokens, plan.gradient_checkpointing, prompt_tokens)
    room = min((machine.ram - learner) / max(machine.generators, 1), layout.most_generator)
    if machine.cards:
        room = (plan.split.share if plan.split else layout.share_apart) * layout.generator_card.memory
    if "KV cache" in generator:
        fitting = max(int(room) - on_device(needs.generator(0)), needs.generator(1)["KV cache"])
        generator["KV cache"] = min(generator["KV cache"], fitting)
    return {
        "learner": needs.learner(plan.micro_batch_tokens, plan.gradient_checkpointing),
        **({"generator": generator} if layout.config.samples else {}),
    }


def report_plan(layout: Layout) -> dict[str, Any]:
    """The plan that `rollstream run` would follow on this machine. Raises if the run cannot fit."""
    shortage = refuse_what_cannot_fit(layout)
    plan, machine = plan_memory(layout), layout.machine
    share = plan.split.share if plan.split else layout.share_apart
    given = [name for name in PLANNED if getattr(layout.config.learner, name) != "auto"]
    warnings = [shortage] if shortage else list(plan.warnings)
    if 0 < len(machine.cards) < (wanted := max(machine.ranks, layout.needs.width)):
        warnings.append(f"The plan is for {wanted} such GPUs, and this machine has {len(machine.cards)}.")
    return {
        "gpus": [{"name": card.name, "bytes": card.memory} for card in machine.cards],
        "ram_bytes": machine.ram,
        "micro_batch_tokens": plan.micro_batch_tokens,
        "gradient_checkpointing": plan.gradient_checkpointing,
        "shared_gpu": plan.split is not None,
        "generator_share": share if machine.cards and layout.config.samples else None,
        "given": given + ["generator_share"] * bool(layout.given_share),
        "warnings": warnings,
    }


def describe_memory(plan: dict[str, Any], roles: dict[str, dict[str, int]]) -> list[str]:
    def given(name: str) -> str:
        return " (as you set it)" if name in plan["given"] else ""

    cards = [f"{card['name']} with {_size(card['bytes'])}" for card in plan["gpus"]]
    machine = ", ".join(f"{cards.count(card)} × {card}" for card in dict.fromkeys(cards))
    checkpointing = "on" if plan["gradient_checkpointing"] else "off"
    lines = [
        f"machine: {machine or 'no GPU, and ' + _size(plan['ram_bytes']) + ' of RAM'}",
        f"micro-batch: {plan['micro_batch_tokens']:,} tokens{given('micro_batch_tokens')}",
        f"checkpointing: {checkpointing}{given('gradient_checkpointing')}",
    ]
    if share := plan["generator_share"]:
        card = "the learner's GPU" if plan["shared_gpu"] else "a GPU apart from the learner's"
        lines.append(f"each generator takes {share:.0%} of {card}{given('generator_share')}")
    for role, parts in roles.items():
        listed = ", ".join(f"{part} {_size(size)}" for part, size in parts.items() if part != HOST_COPY)
        host = _size(parts[HOST_COPY])
        lines.append(f"{role}: {_size(on_device(parts))} on its device ({listed}), and a host copy of {host}")
    return lines


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
