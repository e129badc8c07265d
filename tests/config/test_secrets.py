import pytest

from common.config.rewards import RewardConfig


@pytest.mark.parametrize(
    "args",
    [
        {"api_key": "s3cret"},
        {"headers": {"x-api-key": "s3cret"}},
        {"servers": [{"wandb_token": "s3cret"}]},
        {"openai_key": "s3cret"},
        {"database": "postgres://user:s3cret@db/name"},
        {"database": "postgres://user:s3/cret@db/name"},
        {"database": "sftp://user:s3 cret@db/name"},
        {"repository": "https://s3cret@git.example/a"},
        {"data": "cache::s3://key:s3cret@bucket"},
        {"url": "https://judge.example/v1?key=s3cret"},
    ],
)
def test_a_secret_among_options_is_refused(args):
    with pytest.raises(ValueError, match="looks like a secret"):
        RewardConfig(use="judge", args=args)


def test_ordinary_options_are_not_taken_for_secrets():
    args = {
        "eos_token": "</s>",
        "answer_key": "a",
        "api_key_env": "KEY",
        "data": "abfs://container@account/a",
        "url": "http://host:8000/v1?version=2",
        "models": ["http://host:8000/v1/@team/model", "http://host:8000?user=a@b.org/"],
    }
    assert RewardConfig(use="judge", args=args).args == args
