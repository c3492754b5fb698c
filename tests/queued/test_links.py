"""A real S3 server behind a link that is slow, breaks or refuses."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from burnish.pipeline.errors import SourceChangedError
from burnish.workers.errors import StoreError, StoreOutageError
from burnish.workers.storage import clients, remote
from burnish.workers.storage.locating import locate
from tests.queued.fleet import finish
from tests.queued.models import write_models
from tests.queued.servers import free_port, until

MIB = 2**20


@pytest.fixture
def prefix(s3, link, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", link.url)
    monkeypatch.setattr(remote, "_is_worth_waiting_for", {})
    return s3.new_prefix()


def test_an_upload_may_take_longer_than_an_answer_may(prefix, link, tmp_path, monkeypatch):
    """Scaled down from 20 s. The chaos benchmark stores 64 MiB with the real timeouts."""
    monkeypatch.setitem(clients._TIMEOUTS["answers"], "read_timeout", "500ms")
    link.bits_per_second = 16e6
    (tmp_path / "model").write_bytes(contents := os.urandom(6 * MIB))
    place = locate(prefix.url) / "model"
    stamp = place.receive(tmp_path / "model")
    assert prefix.get("model") == contents
    assert stamp.startswith(f"{6 * MIB}-")


def test_a_download_goes_on_from_where_it_broke(prefix, link, tmp_path):
    prefix.put("model", contents := os.urandom(24 * MIB))
    link.breaks_after = 2 * MIB
    assert (locate(prefix.url) / "model").fetch(tmp_path).read_bytes() == contents
    assert link.cuts > 8 and link.bytes_returned < 2 * len(contents)


def test_a_resumed_download_does_not_mix_two_versions(prefix, link, tmp_path):
    prefix.put("model", bytes(8 * MIB))
    link.breaks_after, link.bits_per_second = 2 * MIB, 32e6
    with ThreadPoolExecutor(1) as pool:
        download = pool.submit((locate(prefix.url) / "model").fetch, tmp_path)
        until(lambda: link.bytes_returned > MIB)
        link.status = 503
        prefix.put("model", b"x" * 8 * MIB)
        link.status = None
        with pytest.raises(SourceChangedError):
            download.result()
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(("size", "status"), [(1, 503), (6 * MIB, 429)])
def test_an_upload_waits_out_a_busy_store(prefix, link, tmp_path, size, status):
    (tmp_path / "model").write_bytes(bytes(size))
    link.status = status
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit((locate(prefix.url) / "model").receive, tmp_path / "model")
        until(lambda: link.refusals > 3 or upload.done())
        link.status = None
        upload.result()
    assert len(prefix.get("model")) == size


def test_submit_waits_out_three_seconds_of_503(prefix, link, fleet):
    write_models(fleet.models, "a.onnx", "b.onnx")
    link.status = 503
    with ThreadPoolExecutor(1) as pool:
        submission = pool.submit(fleet.submit, out=prefix.url)
        until(lambda: link.refusals)
        time.sleep(3)
        link.status = None
        assert submission.result().status().queued == 2


@pytest.mark.parametrize(
    ("status", "kind", "advice"),
    [(301, StoreError, "set AWS_REGION"), (501, StoreError, "501"), (503, StoreOutageError, "503")],
)
def test_only_what_may_pass_counts_as_an_outage(prefix, link, monkeypatch, status, kind, advice):
    monkeypatch.setattr(remote, "SECONDS_OF_PATIENCE", 0)
    link.status = status
    with pytest.raises(StoreError, match=advice) as refusal:
        (locate(prefix.url) / "model").read()
    assert refusal.type is kind


def test_the_users_own_client_variables_are_kept(s3, link, monkeypatch, tmp_path):
    prefix = s3.new_prefix()
    prefix.put("model", b"contents")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_PROXY_URL", link.url)
    assert (locate(prefix.url) / "model").read() == b"contents"
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "absent.pem"))
    with pytest.raises(StoreError, match=r"AWS_CA_BUNDLE: .*absent\.pem"):
        (locate(prefix.url) / "model").read()


def test_ctrl_c_ends_a_command_whose_store_never_answers(machine, s3):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        variables = s3.environment | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "AWS_READ_TIMEOUT": "1000s",
        }
        command = machine.start("run", "s3://models/zoo", "--out", "out", variables=variables)
        with silent.accept()[0]:
            command.send_signal(signal.SIGINT)
            finish(command, status=130)
