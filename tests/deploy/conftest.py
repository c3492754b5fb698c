"""The deployment files, as their own tools read them."""

import json
import subprocess

import pytest
import yaml

from tests.tools import ROOT, require


@pytest.fixture(scope="session")
def compose_config(tmp_path_factory):
    nowhere = tmp_path_factory.mktemp("compose")
    (nowhere / "env").touch()

    def config(**variables):
        command = [require("docker-compose"), "--file", ROOT / "deploy/compose.yaml", "--profile", "gpu"]
        command += ["--env-file", nowhere / "env", "config", "--format", "json"]
        return subprocess.run(command, env={"HOME": nowhere, **variables}, capture_output=True, text=True)

    return config


@pytest.fixture(scope="session")
def services(compose_config):
    config = compose_config(REDIS_PASSWORD="test-password", STORE_SECRET_KEY="test-secret")
    assert (config.returncode, config.stderr) == (0, "")
    return json.loads(config.stdout)["services"]


@pytest.fixture(scope="session")
def manifests(tmp_path_factory):
    """Each Kubernetes object under "Kind/name"."""
    command = [require("kubectl"), "kustomize", ROOT / "deploy/kubernetes"]
    built = subprocess.run(
        command, env={"HOME": tmp_path_factory.mktemp("kubectl")}, capture_output=True, text=True
    )
    assert (built.returncode, built.stderr) == (0, "")
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in yaml.safe_load_all(built.stdout)}


@pytest.fixture(scope="session")
def dockerfile():
    """The arguments of each kind of instruction, in the order of the file."""
    instructions = {}
    for line in (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "").splitlines():
        if line and not line.startswith("#"):
            keyword, _, arguments = line.partition(" ")
            instructions.setdefault(keyword, []).append(arguments)
    return instructions
