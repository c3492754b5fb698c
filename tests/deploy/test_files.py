"""What docker-compose and kubectl cannot know: that the files agree with each other and with burnish."""

import tomllib

import pytest
import typer
from pydantic import ByteSize, TypeAdapter

from burnish.cli.main import app
from burnish.workers import queues
from tests.tools import ROOT

DEVICES = ["cpu", "gpu"]


def worker_flags(command):
    name, *arguments = command
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


def byte_count(text):
    return TypeAdapter(ByteSize).validate_python(text)


@pytest.mark.parametrize("given", ["REDIS_PASSWORD", "STORE_SECRET_KEY"])
def test_compose_has_no_default_secret(compose_config, given):
    config = compose_config(**{given: "x"})
    assert config.returncode != 0
    assert "deploy/.env" in config.stderr


def test_compose_publishes_ports_on_loopback_only(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }


@pytest.mark.parametrize("device", DEVICES)
def test_a_compose_worker_is_built_from_a_real_target_and_has_time_to_drain(services, dockerfile, device):
    worker = services[f"{device}-worker"]
    assert worker["build"]["target"] in [line.split()[-1] for line in dockerfile["FROM"]]
    assert worker["stop_grace_period"] == "1h0m0s"
    assert worker_flags(worker["command"])["time_limit"] < 3600


def test_only_gpu_workers_ask_for_a_gpu(services, manifests):
    assert [name for name, service in services.items() if "profiles" in service] == ["gpu-worker"]
    assert services["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    for device, tag, gpus in [("cpu", "cpu", None), ("gpu", "cuda", 1)]:
        [container] = manifests[f"Deployment/worker-{device}"]["spec"]["template"]["spec"]["containers"]
        assert container["image"].endswith(f":{tag}")
        assert container["resources"]["limits"].get("nvidia.com/gpu") == gpus


def test_a_gpu_worker_finds_the_driver_on_gke_and_exits_without_a_gpu(services, manifests):
    [container] = manifests["Deployment/worker-gpu"]["spec"]["template"]["spec"]["containers"]
    assert {"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"} in container["env"]
    for command in (container["args"], services["gpu-worker"]["command"]):
        assert worker_flags(command)["device"] == "cuda"


@pytest.mark.parametrize("device", DEVICES)
def test_a_pod_has_time_to_drain_and_room_for_its_engines(manifests, dockerfile, device):
    pod = manifests[f"Deployment/worker-{device}"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    flags = worker_flags(container["args"])
    assert flags["time_limit"] < pod["terminationGracePeriodSeconds"]
    room = byte_count(container["resources"]["limits"]["memory"] + "B")
    assert flags["concurrency"] * byte_count(flags["memory_limit"]) < room
    assert [str(port["containerPort"]) for port in container["ports"]] == dockerfile["EXPOSE"]


@pytest.mark.parametrize(("device", "queue"), [("cpu", queues.CPU), ("gpu", queues.GPU)])
def test_keda_watches_the_lists_that_jobs_wait_in(manifests, device, queue):
    scaling = manifests[f"ScaledObject/worker-{device}"]["spec"]
    assert f"Deployment/{scaling['scaleTargetRef']['name']}" in manifests
    assert {trigger["metadata"]["listName"] for trigger in scaling["triggers"]} == {
        queue,
        queue + queues.URGENT,
    }
    redis = manifests["Service/redis"]
    address = f"redis.{redis['metadata']['namespace']}.svc:{redis['spec']['ports'][0]['port']}"
    for trigger in scaling["triggers"]:
        assert trigger["metadata"]["address"] == address
        assert f"TriggerAuthentication/{trigger['authenticationRef']['name']}" in manifests


def test_redis_is_set_up_alike_in_both(services, manifests):
    [container] = manifests["StatefulSet/redis"]["spec"]["template"]["spec"]["containers"]
    *settings, _password = services["redis"]["command"]
    assert (container["image"], container["args"][:-1]) == (services["redis"]["image"], settings)


def test_the_images_name_a_real_extra_and_do_not_end_as_root(dockerfile):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert dict(line.split("=") for line in dockerfile["ARG"])["CUDA_EXTRA"] in extras
    assert dockerfile["USER"] == ["10001", "root", "10001"]


def test_the_build_context_holds_what_a_wheel_is_built_from():
    rules = (ROOT / "deploy/Dockerfile.dockerignore").read_text().split()
    needed = {"pyproject.toml", "setup.py", "LICENSE", "README.md", "src", "kernels", "pipeline", "workers"}
    assert needed <= {rule[1:] for rule in rules if rule.startswith("!") and (ROOT / rule[1:]).exists()}
