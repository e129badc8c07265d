"""Two ranks do what one does, whichever of them gets the images."""

import torch
from safetensors.torch import load_file

from tests.support.image_ranks import CASES, story
from tests.support.images import make_vision_model
from tests.support.two_ranks import run_on_two_ranks


def test_two_ranks_see_the_results_of_one(tmp_path):
    make_vision_model(tmp_path / "model", "qwen3_vl")
    launch = run_on_two_ranks("tests.support.image_ranks", tmp_path)
    assert launch.returncode == 0, launch.stderr[-6000:]
    for case in CASES:
        first, second = (load_file(tmp_path / f"{case}-{rank}.safetensors")["seen"] for rank in (0, 1))
        tolerance = 0.05 if "bfloat16" in case else 1e-4
        assert first.equal(second)
        torch.testing.assert_close(first, story(tmp_path, case)[1], atol=tolerance, rtol=tolerance)
