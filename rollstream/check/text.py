"""The report of `rollstream check`, for people. It is plain text, so nothing in a row is taken for markup."""

from textwrap import indent
from typing import Any

from common.excerpt import excerpt
from learner.data.columns import as_text
from rollstream.check.attacks import ATTACKS, OWN
from rollstream.check.episode import describe_episode
from rollstream.check.memory import describe_memory
from rollstream.check.rules import describe_rules

_PROMPT_CHARACTERS = 4000
_ANSWER_CHARACTERS = 300


def describe(report: dict[str, Any], of_algorithm: dict[str, list[str]]) -> str:
    sections = {
        "One episode of the agent": describe_episode(report["episode"]),
        "Training data": _training(report),
        "Held-out sets": [_held_out(name, found) for name, found in report["held_out"].items()],
        **of_algorithm,
        "What the rewards pay": _rewards(report),
        "Your own rules, on a made-up batch": describe_rules(report["own_rules"]),
        "How the model will run": [f"{role}: {path}" for role, path in report["paths"].items()],
        "Memory, estimated": describe_memory(report["memory_plan"], report["memory"]),
        "Warnings": report["warnings"],
    }
    blocks = [_example(example) for example in report["examples"][:1]]
    blocks += [f"{title}\n" + indent("\n".join(lines), "  ") for title, lines in sections.items() if lines]
    return "\n\n".join([*blocks, "The check passed."])


def _example(example: dict[str, Any]) -> str:
    def quoted(text: str, limit: int) -> str:
        return "\n".join(f"  | {line}" for line in excerpt(text, limit).split("\n"))

    lines = [
        f"The first prompt as the model sees it ({example['origin']}, {len(example['token_ids']):,} tokens)",
        quoted(example["text"], _PROMPT_CHARACTERS),
    ]
    for part in ("answer", "reference"):
        if text := as_text(example[part]):
            lines += [f"Its {part}", quoted(text, _ANSWER_CHARACTERS)]
    return "\n".join(lines)


def _training(report: dict[str, Any]) -> list[str]:
    lines = []
    for source in report["sources"]:
        prompt = f"'{source['prompt_column']}'" if source["prompt_column"] else "the template"
        columns = [
            f"{part} from '{name}'" for part in ("answer", "reference") if (name := source[f"{part}_column"])
        ]
        answer = ", ".join(columns) or "no answer column"
        share = f", {source['share']:.1%} of the mix" if len(report["sources"]) > 1 else ""
        lines.append(f"{source['name']}: {source['rows']:,} rows{share}; prompt from {prompt}, {answer}")
        if source["examined"] < source["rows"]:
            lines.append(f"  the counts are of a sample of {source['examined']:,} rows")
        for reason, count in source["skipped"].items():
            lines.append(f"  {count:,} skipped as {reason}, such as {source['skipped_examples'][reason]}")
        if source["without_answer"] and (source["answer_column"] or not source["reference_column"]):
            lines.append(f"  {source['without_answer']:,} without an answer")
    if tokens := report["prompt_tokens"]:
        lines.append(
            f"prompt tokens: {tokens['min']:,} to {tokens['max']:,}, median {tokens['median']:,}, "
            f"limit {report['prompt_limit']:,}"
        )
        if (images := report["images"]) and images["count"]:
            each = images["tokens"]
            lines.append(
                f"  {images['count']:,} images in {images['rows']:,} rows, of {each['min']:,} to "
                f"{each['max']:,} tokens each, median {each['median']:,}"
            )
        if added := report["environment_tokens"]:
            lines.append(f"  tools and the first observation add up to {added:,} in the rows tried")
        lines.append(
            f"{sum(report['skipped'].values()):,} skipped, {report['duplicates']:,} duplicates (kept)"
        )
    return lines


def _held_out(name: str, found: dict[str, Any]) -> str:
    skipped = "".join(f", {count:,} skipped as {reason}" for reason, count in found["skipped"].items())
    overlap = f"{found['overlap']:,} also in the training rows examined"
    return f"{name}: {found['prompts']:,} prompts{skipped}; {overlap}"


def _rewards(report: dict[str, Any]) -> list[str]:
    means, kinds = report["attacks"]["means"], [OWN, *ATTACKS]
    table = {name: [f"{row[k]:.3g}" if k in row else "-" for k in kinds] for name, row in means.items()}
    lines = []
    if table:
        table = {f"mean of {report['attacks']['rows']} rows": kinds} | table
        for name, row in table.items():
            cells = (cell.rjust(max(len(kind), 6)) for cell, kind in zip(row, kinds, strict=True))
            lines.append("  ".join([name.ljust(max(map(len, table))), *cells]))
    for name in report["rewards"]:
        if name in report["attacks"]["left_out"]:
            lines.append(f"{name}: loaded, but not called, since it costs money; add --paid to try it")
        elif name not in means and "/" not in name:
            lines.append(f"{name}: loaded; no row tried has a value")
    return lines
