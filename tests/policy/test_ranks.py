"""Two real processes over gloo do what one does."""

import functools

import pytest
import torch
from safetensors.torch import load_file

from tests.support.families import make_family
from tests.support.models import make_tiny_model
from tests.support.policies import mixed_rows
from tests.support.policy_ranks import CASES, policy_for, step, story
from tests.support.two_ranks import run_on_two_ranks

pytestmark = [pytest.mark.parametrize("case", CASES), pytest.mark.parametrize("sharding", ["ddp", "fsdp"])]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    for family in {family for family, _ in CASES.values()}:
        (make_family if family in ("gemma3", "qwen3_next") else make_tiny_model)(root / family, family)
    launch = run_on_two_ranks("tests.support.policy_ranks", root)
    assert launch.returncode == 0, launch.stderr[-6000:]
    return root


@functools.cache
def alone(root, case):
    return story(root, case, "ddp", root / "alone" / case)


def assert_alike(found, expected, case):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype
        error, size = (found[name] - tensor).float().norm(), tensor.float().norm()
        assert error <= (0.2 if "bfloat16" in case else 1e-3) * size, name


def test_every_rank_sees_the_results_of_one(root, sharding, case):
    first, second = (load_file(root / sharding / case / f"seen-{rank}.safetensors") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    tolerance = 0.02 if "bfloat16" in case else 1e-5
    torch.testing.assert_close(first, alone(root, case), atol=tolerance, rtol=tolerance)
    assert torch.equal(first["next step"], first["next step again"])
    assert torch.equal(first["reference"], first["reference first"])


def test_ranks_publish_and_save_the_weights_of_one(root, sharding, case):
    alone(root, case)
    files = [
        path.relative_to(root / "alone" / case) for path in (root / "alone" / case).glob("*/*.safetensors")
    ]
    assert len(files) == (3 if "lora" in case else 2)
    for file in ["sampler.safetensors", *files]:
        found, expected = (load_file(root / run / case / file) for run in (sharding, "alone"))
        assert_alike(found, expected, case)


def test_one_rank_resumes_from_the_state_of_two(root, sharding, case):
    policy = policy_for(root, case)
    policy.load_state(root / sharding / case / "state")
    expected = load_file(root / sharding / case / "seen-0.safetensors")["next step"]
    tolerance = 0.02 if "bfloat16" in case else 1e-5
    torch.testing.assert_close(step(policy, mixed_rows(9)), expected, atol=tolerance, rtol=tolerance)
    tensors = {name: tensor.cpu() for name, tensor in policy.sampler_tensors(frozen=True)}
    assert_alike(tensors, load_file(root / sharding / case / "sampler.safetensors"), case)
