"""A model that changes upstream between a start and a resume. The hub is its cache, read offline."""

import json

from safetensors.torch import load_file

from tests.support.models import DIGITS_AND_LETTERS, make_tiny_model


def publish(repository, commit, seed):
    folder = repository / "snapshots" / commit
    make_tiny_model(folder, chat=False, alphabet=DIGITS_AND_LETTERS, seed=seed)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    return load_file(folder / "model.safetensors")["model.embed_tokens.weight"]


def test_a_resume_with_lora_keeps_the_base_that_the_run_began_with(project):
    repository = project.folder / "hub" / "models--someone--tiny"
    project.env |= {"HF_HUB_CACHE": str(repository.parent), "HF_HUB_OFFLINE": "1"}
    project.configure(model={"name": "someone/tiny", "lora": {"rank": 2}})
    first = publish(repository, "a" * 40, seed=0)
    project.run("learner.steps=1")
    assert json.loads((project.run_dir / "hub_commits.json").read_text()) == {"someone/tiny@main": "a" * 40}

    assert not publish(repository, "b" * 40, seed=1).equal(first)
    project.run("learner.steps=2")
    assert project.summary()["steps"] == 2
    assert load_file(project.run_dir / "model" / "model.safetensors")["model.embed_tokens.weight"].equal(
        first
    )
