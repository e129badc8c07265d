import re

import kubernetes_validate
import pytest
import yaml

from common.config import load_config
from tests.support.compose import ROOT

FOLDER = ROOT / "deploy" / "kubernetes"
FILES = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
RESOURCES = [resource for name in FILES for resource in yaml.safe_load_all((FOLDER / name).read_text())]
WORKLOADS = {each["metadata"]["name"]: each for each in RESOURCES if "template" in each["spec"]}
VERSION = "1.33"


@pytest.mark.parametrize("resource", RESOURCES, ids=lambda each: f"{each['kind']}-{each['metadata']['name']}")
def test_each_manifest_fits_the_schema_which_refuses_a_stray_key(resource):
    kubernetes_validate.validate(resource, VERSION, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(
            {**resource, "spec": {**resource["spec"], "stray": 1}}, VERSION, strict=True
        )


def test_the_manifests_refer_to_each_other():
    assert {path.name for path in FOLDER.iterdir()} == {*FILES, "kustomization.yaml"}
    [service] = [each for each in RESOURCES if each["kind"] == "Service"]
    assert (
        service["spec"]["selector"] == WORKLOADS["rollstream-redis"]["spec"]["template"]["metadata"]["labels"]
    )
    assert WORKLOADS["rollstream-generator"]["kind"] == "Deployment"
    for role in ("learner", "generator", "reward", "teacher"):
        pod = WORKLOADS[f"rollstream-{role}"]["spec"]["template"]["spec"]
        [container] = pod["containers"]
        variables = {each["name"]: each["value"] for each in container["env"]}
        assert container["args"][0] == role
        assert re.search(r"@(.*):", variables["REDIS_URL"])[1] == service["metadata"]["name"]
        assert variables["ROLLSTREAM_HEALTH_FILE"] in container["livenessProbe"]["exec"]["command"][-1]
        mounted = {mount["name"] for mount in container.get("volumeMounts", [])}
        assert mounted == {volume["name"] for volume in pod.get("volumes", [])}


def test_the_dashboard_reads_the_learners_folder_on_the_port_that_prometheus_scrapes():
    template = WORKLOADS["rollstream-learner"]["spec"]["template"]
    [dashboard], [learner] = template["spec"]["initContainers"], template["spec"]["containers"]
    assert dashboard["args"][1:3] == learner["args"][1:3]
    assert f"--port={template['metadata']['annotations']['prometheus.io/port']}" in dashboard["args"]
    assert dashboard["restartPolicy"] == "Always" and dashboard["volumeMounts"][0]["readOnly"]


def test_the_learner_asks_for_the_gpus_that_it_uses_and_keeps_its_run_on_the_volume():
    [container] = WORKLOADS["rollstream-learner"]["spec"]["template"]["spec"]["containers"]
    config = load_config(ROOT / "examples" / "arithmetic" / "config.yaml", container["args"][2:])
    assert config.learner.devices == container["resources"]["limits"]["nvidia.com/gpu"]
    assert any(config.run.dir.startswith(mount["mountPath"] + "/") for mount in container["volumeMounts"])
