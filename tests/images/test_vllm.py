"""Images through the learner and vLLM. Without torchvision, vLLM can load only SmolVLM."""

import pytest
from transformers import AutoConfig

from actors.engines.interface import UnsupportedModel
from actors.engines.vllm.images import check_images
from actors.engines.vllm.installation import import_vllm
from common.config.images import ImagesConfig
from tests.families.conftest import quick_vllm_starts  # noqa: F401
from tests.support.image_sides import ON, TRAINED, check_family
from tests.support.images import VISION_FAMILIES, case
from tests.support.policies import LORA

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("quick_vllm_starts")]


@pytest.mark.parametrize(
    ("lora", "images"), [(LORA, ON), (None, TRAINED)], ids=["lora-frozen_tower", "full-trained_tower"]
)
@pytest.mark.parametrize("name", [case(name, on_vllm=True) for name in VISION_FAMILIES])
def test_vllm_and_the_learner_agree(tmp_path, name, lora, images):
    if import_vllm() == "cpu" and name in ("gemma3", "gemma4", "qwen3_5"):
        pytest.skip("vLLM's CPU build lacks this attention in float32")
    check_family(tmp_path, name, lora, images, engine="vllm", max_completions=16)


@pytest.mark.parametrize(
    ("kind", "processor", "reason"),
    [
        ("gemma3", {}, "attend both ways"),
        ("llava", {}, "the images of a llava model"),
        ("idefics3", {"max_image_size": {"longest_edge": 128}}, "only at full size"),
    ],
)
def test_what_vllm_would_compute_differently_is_left_to_the_other_engine(kind, processor, reason):
    with pytest.raises(UnsupportedModel, match=reason):
        check_images(AutoConfig.for_model(kind), ImagesConfig(processor=processor), "cpu")
