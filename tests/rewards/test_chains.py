"""Decoding, and where JEPO's chain of thought ends."""

import pytest
from tokenizers import Tokenizer, decoders, models

from actors.scoring.text import TextCodec
from tests.support.scoring import byte_tokenizer, group_of, own, score_all


@pytest.mark.parametrize(
    ("tokenizer", "expected"),
    [
        (byte_tokenizer(), 11),
        (byte_tokenizer(special=["</s>", "<answer>"]), 4),
        (byte_tokenizer(added=[">1"]), 11),
    ],
    ids=["spelt out", "special token", "merged with the answer"],
)
def test_a_chain_ends_with_the_token_that_completes_the_first_marker(tmp_path, tokenizer, expected):
    texts = ["éa<answer>12<answer>", "no marker", " \n<answer>12", "<answer", "éa<answer>"]
    group = group_of(texts, tokenizer=tokenizer, cut=[4])
    [scores] = score_all(tmp_path, [], [group], tokenizer, algorithm={"name": "jepo"})
    assert scores.chain_lengths == [expected, None, None, None, expected]
    assert scores.rewards == {}


def test_a_cut_inside_a_character_does_not_hide_an_earlier_marker():
    tokenizer = Tokenizer(
        models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True)
    )
    tokenizer.decoder = decoders.ByteFallback()
    codec = TextCodec({"tokenizer.json": tokenizer.to_str().encode()}, [])
    for count in range(8):
        text = "a\n" + "😀" * count
        assert codec.through_marker(list(text.encode()), text, "\n") == 2


def test_a_split_function_gives_the_chain_and_its_faults_are_errors(tmp_path):
    source = """
    def split(text):
        if text == "raise": raise KeyError(text)
        if text == "other": return "not a prefix"
        return text[: text.index(":") + 1] if ":" in text else None
    """
    algorithm = {"name": "jepo", "jepo": {"split": own(tmp_path, source, "split")["use"]}}
    [scores] = score_all(
        tmp_path, [], [group_of(["é so: 12", "none", "raise", "other"])], algorithm=algorithm
    )
    assert scores.chain_lengths == [6, None, None, None]
    assert [(e.reward, e.completions) for e in scores.errors] == [("jepo.split", [2]), ("jepo.split", [3])]
    assert scores.rewards == {}


def test_special_tokens_are_left_out_unless_they_are_markers():
    tokenizer = byte_tokenizer(special=["</s>", "<|pad|>", "</think>", "<tool_call>"], added=["<|end|>"])
    files = {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": b'{"eos_token": "<|end|>"}',
    }
    ids = tokenizer.encode("a</think><|pad|><tool_call>b</s><|end|>").ids
    assert TextCodec(files, []).decode([*ids, 10**6]) == "a</think><tool_call>b"
