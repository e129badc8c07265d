# What .ci/run checks, with the tools in .venv: the lint before a commit, the tests before a push.
minimum_pre_commit_version: "3.2.0"
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: make lint
        language: system
        pass_filenames: false
        files: \.(py|toml|md)$
        stages: [pre-commit]
      - id: test
        name: tests
        entry: make test
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
