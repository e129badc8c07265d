import importlib.util
import json
import os
import shutil

import httpx

from rollstream.starter import init
from tests.support.compose import ROOT, LocalCompose, services
from tests.support.ports import free_port

ROLES = ("learner", "generator", "reward", "teacher")


def test_the_services_train_a_users_project_and_exit_cleanly(tmp_path, tiny_model):
    project = tmp_path / "project"
    init(project)
    shutil.copytree(tiny_model, project / "tiny")
    settings = "model.name=tiny learner.steps=3 sampling.group_size=2 evaluation.max_prompts=4"
    shutil.copy(ROOT / "examples/own_rules/sapo.py", project)
    settings += " algorithm.loss=sapo.py:sapo teacher.name=tiny teacher.engine=transformers"
    found = services(
        tmp_path,
        ROLLSTREAM_PROJECT=project,
        ROLLSTREAM_CONFIG="config.yaml",
        ROLLSTREAM_ARGS=settings,
        ROLLSTREAM_RUN="mine",
        OMP_NUM_THREADS=1,
    )
    local, port = LocalCompose(tmp_path / "host"), free_port()
    dashboard = json.dumps(found["dashboard"]).replace("0.0.0.0", "127.0.0.1").replace("8765", str(port))
    try:
        local.start("dashboard", json.loads(dashboard))
        local.wait(lambda: local.healthy("dashboard"), "the dashboard")
        local.start("redis", found["redis"])
        local.wait(lambda: local.healthy("redis"), "Redis")
        for role in ROLES:
            local.start(role, found[role])
        local.wait(lambda: all(local.processes[role].poll() == 0 for role in ROLES), "every role to exit 0")
        scraped = httpx.get(
            f"http://127.0.0.1:{port}/metrics", headers={"Host": "dashboard:8765"}, trust_env=False
        )
        assert 'rollstream_steps_total{run="mine"} 3.0' in scraped.text
    finally:
        local.down()

    run = project / "runs" / "arithmetic"
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in metrics if "rewards/brief/mean" in line] == [1, 2, 3]
    assert all("loss/gate_slope" in line and "distill/kl" in line for line in metrics)
    assert json.loads((run / "summary.json").read_text())["ledger"]["trained"] == 12
    assert (run / "model" / "config.json").is_file()
    assert ("vllm" if importlib.util.find_spec("vllm") else "transformers") in local.log("generator")
    for role in ROLES:
        assert local.healthy(role)
        os.utime(local.folder / role / "rollstream-health", (0, 0))
        assert not local.healthy(role)
