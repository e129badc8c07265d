"""JEPO's rows, whole steps and held-out bound."""

import math

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from common.errors import InputError
from common.messages import Prompt
from learner.algorithms import make_algorithm as algorithm_of
from learner.algorithms.jepo.chains import ChainBuilder
from learner.policy.interface import SequenceOutput, TokenSequence
from learner.policy.model_info import ModelInfo, load_model_info
from learner.policy.policy import Policy
from learner.trainer import train_step
from tests.support.models import make_tiny_model, tiny_tokenizer
from tests.support.toy_policy import (
    EOS,
    ToyPolicy,
    assert_near,
    completion,
    make_algorithm,
    make_config,
    scored,
)

TOKENIZER = tiny_tokenizer()


def encode(text, tokenizer=TOKENIZER):
    return tokenizer.encode(text, add_special_tokens=False)


def group_of(texts, reference="12", rewards=None, tokenizer=TOKENIZER, **task):
    """In each text a `|` shows where the chain ends. One without it is malformed."""
    completions = [completion(encode(text.replace("|", ""), tokenizer)) for text in texts]
    chains = [len(encode(text.partition("|")[0], tokenizer)) if "|" in text else None for text in texts]
    return scored(rewards or {}, completions, chains=chains, reference=reference, **task)


def fabricated(text, reference="12", context_length=None, tokenizer=TOKENIZER, **settings):
    builder = ChainBuilder(
        make_config(name="jepo", jepo=settings), ModelInfo(tokenizer, None, [EOS], context_length)
    )
    (chain,) = builder.chains(group_of([text], reference, tokenizer=tokenizer))
    return chain, chain.sequence(Prompt(token_ids=[0], content=""), 0.7)


def jepo_algorithm(rewards=None, context_length=None, settings=None, **jepo):
    options = {"name": "jepo", "jepo": jepo, **(settings or {})}
    return make_algorithm(rewards or {}, tokenizer=TOKENIZER, context_length=context_length, **options)


@pytest.mark.parametrize(
    ("settings", "text", "chain", "appended"),
    [
        ({}, "so<answer>|99</answer></s>", "so<answer>", "12</answer></s>"),
        ({"marker": "The answer is"}, "so The answer is| 99.", "so The answer is", " 12</s>"),
        ({"marker": "####"}, "so ####| 99", "so ####", " 12</s>"),
        ({"marker": "</think>"}, "so</think>|99", "so</think>", "\n\n12</s>"),
        ({"marker": "\\boxed{"}, "so \\boxed{|99}", "so \\boxed{", "12}</s>"),
        ({"marker": "=", "before_reference": "", "after_reference": "."}, "x=|99", "x=", "12.</s>"),
        ({"marker": "</think>"}, "so</think>\n|\n99", "so</think>\n", "\n12</s>"),
        ({"split": "mine:split"}, "so |99", "so ", "12</s>"),
        ({"split": "mine:split"}, "so </s>|", "so ", "12</s>"),
        ({"split": "mine:split", "before_reference": " "}, "so</s>", "so", " 12</s>"),
        ({}, "so 99</s>", "so 99", "<answer>12</answer></s>"),
        ({"marker": "So:"}, "hm</s>", "hm", " So: 12</s>"),
        ({}, "so 99", "so 99", "<answer>12</answer></s>"),
        ({"missing_marker": "leave_out"}, "so 99</s>", "so 99</s>", ""),
        ({}, " <answer>99</answer></s>", " <answer>99</answer></s>", ""),
        ({}, " </s>", " </s>", ""),
    ],
)
def test_the_reference_takes_the_place_of_the_models_answer(settings, text, chain, appended):
    _, row = fabricated(text, **settings)
    end = len(row.tokens) - row.appended
    assert (TOKENIZER.decode(row.tokens[:end]), TOKENIZER.decode(row.tokens[end:])) == (chain, appended)
    assert row.mask.all()


def test_a_special_token_in_a_reference_stays_text():
    chain, _ = fabricated("so<answer>|", "a</s>b")
    assert chain.answer.count(EOS) == 1
    assert EOS in encode("a</s>b")


def test_a_tokenizer_that_starts_every_text_with_a_space_adds_none_to_the_reference():
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(["<s>", "</s>", *"▁\nx=12"])}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    for before in ("", " "):
        _, row = fabricated("x", tokenizer=tokenizer, marker="=", before_reference=before)
        assert tokenizer.decode(row.tokens) == f"x={before}12</s>"


def test_a_chain_whose_last_token_holds_part_of_the_answer_is_flagged():
    assert fabricated("so<answer>9|9")[0].leaks
    assert not fabricated("so<answer>|99")[0].leaks


def test_a_reference_that_overflows_is_left_out_whole():
    text, needed = "so<answer>|99</s>", 1 + len("so<answer>12</answer>") + 1
    assert fabricated(text, context_length=needed)[0].answer
    chain, row = fabricated(text, context_length=needed - 1)
    assert (chain.overflows, chain.well_formed, TOKENIZER.decode(row.tokens)) == (
        True,
        True,
        "so<answer>99</s>",
    )
    algorithm = jepo_algorithm(context_length=needed)
    result = train_step(algorithm, ToyPolicy(258), [group_of([text, "longer" + text])], 0, 0.1)
    assert (result.metrics["jepo/overflow_ratio"], result.advantages) == (0.5, [[0, 0]])


@pytest.mark.parametrize(
    ("tokenizer", "marker", "cause"),
    [(TOKENIZER, "done</s>", "ends a completion"), (tiny_tokenizer(alphabet="01 "), "=", "cannot write")],
)
def test_a_marker_that_the_model_could_never_write_is_refused(tokenizer, marker, cause):
    with pytest.raises(InputError, match=cause):
        make_algorithm({}, tokenizer=tokenizer, name="jepo", jepo={"marker": marker})


class Scripted:
    """A policy with given sums of log-probs for each chain, told apart by its first token, and its answer."""

    def __init__(self, chains, answers):
        self.chains, self.answers = chains, answers

    def score(self, rows, reference=False):
        found = []
        for row in rows:
            i, appended = row.tokens[0] - 2, row.appended
            length = len(row.tokens) - appended
            sums = [(self.chains[i], length), (self.answers[i], appended)]
            found.append(
                torch.tensor([total / n for total, n in sums for _ in range(n)], dtype=torch.float64)
            )
        return found

    def backward(self, rows, loss, entropy_gradient=False):
        found = self.score(rows)
        flat = torch.cat(found).requires_grad_()
        loss(list(range(len(rows))), flat, torch.zeros_like(flat)).backward()
        self.derivatives = flat.grad.split([len(part) for part in found])
        return [SequenceOutput(part, torch.zeros_like(part)) for part in found]

    def update(self, learning_rate):
        return 1.0


CHAINS, LENGTHS = [-4, -6, -3, -10], [2, 3, 2, 5]
ANSWERS = [math.log(p) for p in (0.5, 0.2, 0.1, 0.05)]


def scripted_step(well_formed, weights=(1, 1, 1, 1), answers=ANSWERS, settings=None, version=0, **jepo):
    completions = [
        completion([2 + i] * n, [(CHAINS[i] - math.log(weights[i])) / n] * n) for i, n in enumerate(LENGTHS)
    ]
    chains = [n if formed else None for n, formed in zip(LENGTHS, well_formed, strict=True)]
    algorithm = jepo_algorithm(
        settings={"kl_weight": 0, **(settings or {})}, **{"missing_marker": "leave_out", **jepo}
    )
    policy = Scripted(CHAINS, answers)
    return train_step(
        algorithm, policy, [scored({}, completions, chains=chains, reference="1")], version, 0.1
    ), policy


@pytest.mark.parametrize(("loss", "expected"), [("unnorm_jepo", -0.718208 * 4 / 12), ("norm_jepo", 0.331128)])
def test_the_chain_term_with_one_malformed_row(loss, expected):
    result, _ = scripted_step([1, 1, 1, 0], loss=loss, supervised_weight=0)
    assert_near(result.advantages, [[1 + 0.49999, -0.260918 + 0.49999, -0.602399 + 0.49999, -1]])
    assert_near([result.metrics["jepo/bound"], result.metrics["loss"]], [-1.321756, expected])
    assert result.metrics["jepo/malformed_ratio"] == result.metrics["jepo/left_out_ratio"] == 0.25


@pytest.mark.parametrize(("loss", "scale"), [("unnorm_jepo", 4 / 12), ("norm_jepo", 1)])
def test_with_all_chains_well_formed_the_supervised_term_is_the_gradient_of_the_bound(loss, scale):
    result, policy = scripted_step([1, 1, 1, 1], loss=loss, supervised_weight=0.5)
    assert_near(result.advantages, [[1, -0.051348, -0.429754, -0.600415]])
    assert_near(
        [-part[-1] / 0.5 / scale for part in policy.derivatives], [0.588235, 0.235294, 0.117647, 0.058824]
    )
    assert_near(result.metrics["jepo/effective_chains"], 0.85**2 / 0.3025)


def test_with_one_chain_well_formed_it_takes_the_whole_supervised_term():
    result, policy = scripted_step([0, 1, 0, 0], supervised_weight=1)
    assert_near(result.advantages, [[-0.49999, 1, -0.49999, -0.49999]])
    assert_near([result.metrics["jepo/bound"], policy.derivatives[1][-1]], [math.log(0.2), -4 / 12])


def test_with_no_chain_well_formed_only_appending_the_marker_teaches_anything():
    result, policy = scripted_step([0, 0, 0, 0])
    assert (result.metrics["jepo/no_bound_ratio"], "jepo/bound" in result.metrics) == (1, False)
    assert not torch.cat(policy.derivatives).any()
    result, policy = scripted_step([0, 0, 0, 0], missing_marker="append")
    assert result.metrics["jepo/malformed_ratio"] == 1
    assert result.advantages[0][0] > 0 > result.advantages[0][3]
    assert (policy.derivatives[0][LENGTHS[0] :] < 0).all()


def test_an_appended_marker_takes_the_format_penalty_and_is_no_part_of_the_bound():
    result, _ = scripted_step([1, 1, 1, 0], missing_marker="append", answers=[-11, -11, -11, -19])
    assert_near(result.advantages, [[0.49999] * 3 + [-1]])  # 11 answer tokens, 8 of the marker, each at −1
    assert_near(result.metrics["jepo/bound"], -11)


def test_a_chain_after_which_the_reference_is_impossible_is_left_out():
    result, policy = scripted_step([1, 1, 1, 1], answers=[*ANSWERS[:3], -math.inf])
    assert_near(result.advantages, [[1, -0.260918, -0.602399, 0]])
    assert result.metrics["jepo/left_out_ratio"] == 0.25
    assert torch.cat(policy.derivatives).isfinite().all()


def test_stale_chains_are_weighted_once_unless_the_correction_is_off():
    stale = {"well_formed": [1, 1, 1, 1], "weights": [0.5, 1, 2, 1]}
    result, policy = scripted_step(**stale, max_chain_weight=3)
    assert_near([-12 * part[0] for part in policy.derivatives], [1, 0.324280, -0.957003, -0.6748])
    assert_near([result.metrics["jepo/bound"], result.metrics["jepo/weight_ess"]], [-1.860752, 0.81])
    assert scripted_step(**stale, max_chain_weight=1.5)[0].metrics["jepo/clipped_weight_ratio"] == 0.5
    result, _ = scripted_step(**stale, settings={"correction": {"mode": "none"}})
    assert_near(result.advantages, [[1, -0.051348, -0.429754, -0.600415]])


@pytest.mark.parametrize(("weight", "expected"), [(1.5**5, 1.5), (3**5, 2)])
def test_the_format_term_takes_truncated_token_weights(weight, expected):
    _, policy = scripted_step(
        [1, 1, 1, 0], weights=[1, 1, 1, weight], settings={"loss": "ppo"}, format_weight=0.5
    )
    assert_near(policy.derivatives[3] * 12, [0.5 * expected] * 5)


def test_by_default_a_stale_chain_is_weighted_token_by_token_and_the_bound_is_not():
    fresh, _ = scripted_step([1, 1, 1, 1])
    # The third chain's tokens have fallen from a probability of 0.89 to 0.22, so they are masked.
    result, policy = scripted_step([1, 1, 1, 1], weights=[0.5**2, 1, 0.25**2, 2**5], version=1)
    first, second, _, fourth = (
        each + 0.081517 / 4 for each in (1, -0.051348, -0.429754, -0.600415)
    )  # centred
    assert result.metrics["jepo/bound"] == pytest.approx(fresh.metrics["jepo/bound"])
    assert_near([-12 * part[0] for part in policy.derivatives], [0.5 * first, second, 0, 2 * fourth])
    assert result.metrics["jepo/clipped_weight_ratio"] == 0


TEXTS = ["ab<answer>|9</s>", "cde<answer>|8</s>", "no marker</s>"]


def test_the_kl_term_covers_only_the_chains_and_environment_text_is_skipped():
    group, policy = group_of(TEXTS), ToyPolicy(258)
    group.group.completions[0].segments[0].arrays["loss_mask"][0] = False
    result = train_step(jepo_algorithm(), policy, [group], 0, 0.1)
    (rows,) = [rows for rows, reference in policy.scored if reference]
    assert [TOKENIZER.decode(row.tokens[row.mask]) for row in rows] == [
        "b<answer>",
        "cde<answer>",
        "no marker",
    ]
    assert result.metrics["batch/trained_tokens_per_step"] == 9 + 11 + 9
    assert result.metrics["kl"] > 0


def test_a_crash_of_the_split_function_is_no_format_penalty_and_that_of_a_reward_changes_nothing():
    def advantages(rewards, failed):  # the error names `r`, which is a reward only if the config has it
        algorithm = jepo_algorithm(rewards, split="mine:split", missing_marker="leave_out")
        return train_step(algorithm, ToyPolicy(258), [group_of(TEXTS, failed=failed)], 0, 0.1).advantages[0]

    assert advantages({}, [2]) == [0, 0, 0]
    assert_near(advantages({"r": 1}, [2]), [0.57734, 0.57734, -1])


def test_the_hybrid_uses_jepo_only_where_nothing_was_earned_and_shares_one_denominator():
    unsolved, solved = group_of(TEXTS, rewards=[0, None, 0]), group_of(TEXTS, rewards=[1, 0, 0])
    hybrid = jepo_algorithm({"r": 1}, settings={"kl_weight": 0, "dynamic_sampling": True}, hybrid=True)
    runs = [
        (hybrid, [unsolved, solved]),
        (jepo_algorithm(settings={"kl_weight": 0}), [unsolved]),
        (make_algorithm(), [solved]),
    ]
    sums, results = [], []
    for algorithm, batch in runs:
        results.append(train_step(algorithm, policy := ToyPolicy(258), batch, 0, 0.0))
        sums.append(policy.gradients[0] * results[-1].metrics["batch/trained_tokens_per_step"])
    assert_near(sums[0], sums[1] + sums[2], 1e-9)
    assert results[0].advantages == results[1].advantages + results[2].advantages
    assert results[0].metrics["jepo/group_ratio"] == 0.5
    assert [hybrid.has_signal(g) for g in (unsolved, solved, group_of(TEXTS, rewards=[1, 1, 1]))] == [
        True,
        True,
        False,
    ]


def test_pure_jepo_only_reports_rewards():
    algorithm, policies = jepo_algorithm({"r": 1}), [ToyPolicy(258), ToyPolicy(258)]
    for policy, rewards in zip(policies, ([1, 0, 0], [0, 0, 5]), strict=True):
        train_step(algorithm, policy, [group_of(TEXTS, rewards=rewards)], 0, 0.1)
    assert torch.equal(policies[0].gradients[0], policies[1].gradients[0])
    assert algorithm.sample_metrics([group_of(TEXTS, rewards=[3, 0, 0])])["reward"] == 1
    assert "reward" not in jepo_algorithm().sample_metrics([group_of(TEXTS)])


def test_the_held_out_bound_of_greedy_chains_is_the_references_log_likelihood():
    policy, answer = ToyPolicy(258), np.array(encode("12</answer></s>"), np.int32)
    row = TokenSequence(np.array(encode("<answer>"), np.int32), answer, np.ones(len(answer), bool), 1.0)
    expected = float(policy.score([row])[0].sum())
    groups = [group_of([text], temperature=0) for text in (TEXTS[0], TEXTS[2], "</s>")]
    held_out = jepo_algorithm().score_held_out(policy, groups)
    found = held_out.metrics
    names = ["jepo/bound", "jepo/bound_per_token", "jepo/malformed_ratio", "jepo/no_bound_ratio"]
    assert_near([found[name] for name in names], [expected, expected / len(answer), 2 / 3, 1 / 3])
    assert [len(bounds) for bounds in held_out.objective] == [1, 1, 0]
    assert jepo_algorithm().score_held_out(policy, []).metrics == {}
    assert make_algorithm().score_held_out(policy, groups).metrics == {}


def test_the_chain_term_alone_teaches_the_chain_that_leads_to_the_reference():
    tokenizer = tiny_tokenizer(alphabet="abc1")
    a, b, c, one = encode("abc1", tokenizer)
    logits = torch.zeros(6, 6, dtype=torch.float64)
    logits[0, [0, EOS, one]], logits[b, one] = -30, 3
    jepo = {"split": "mine:split", "supervised_weight": 0}
    algorithm = make_algorithm({}, tokenizer=tokenizer, name="jepo", kl_weight=0, jepo=jepo)
    policy, random = ToyPolicy(logits=logits), torch.Generator().manual_seed(0)
    for version in range(20):
        sampler = policy.logits[0].detach().softmax(0)
        ids = torch.multinomial(sampler, 4, replacement=True, generator=random).tolist()
        completions = [completion([i], [math.log(sampler[i])]) for i in ids]
        train_step(algorithm, policy, [scored({}, completions, chains=[1] * 4, reference="1")], version, 1.0)
    assert policy.logits[0].softmax(0)[b] > 0.85
    assert torch.equal(policy.logits[[a, b, c]], logits[[a, b, c]])


def test_a_reference_of_two_thousand_tokens_trains_a_real_model(tmp_path):
    model = make_tiny_model(tmp_path, max_position_embeddings=4096)
    config = make_config({}, model=model, name="jepo", jepo={"supervised_weight": 1})
    info = load_model_info(config.model)
    policy, algorithm = Policy(config, info), algorithm_of(config, info)
    batch = [group_of(TEXTS[1:], reference="so x = 2; " * 200)]
    before = algorithm.score_held_out(policy, batch).metrics
    result = train_step(algorithm, policy, batch, 0, 1e-3)
    assert (result.updates, result.metrics["jepo/reference_tokens"]) == (1, 2010)
    assert result.metrics["jepo/bound"] < -5000  # far below the least probability that a float64 holds
    assert all(map(math.isfinite, result.advantages[0]))
    assert algorithm.score_held_out(policy, batch).metrics["jepo/bound"] > before["jepo/bound"] + 100
