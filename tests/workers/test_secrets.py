import pytest

from burnish.pipeline.errors import OptionError
from burnish.workers.ledger.address import read_address
from burnish.workers.ledger.connection import Connection
from burnish.workers.redaction import redact
from burnish.workers.settings import load_settings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lost redis://:p@ss@host:1/0 again", "lost redis://***@host:1/0 again"),
        ("GET https://host/blob?sv=1&sig=abc%3D&sp=r", "GET https://host/blob?sv=1&sig=***&sp=r"),
        ("GET https://host/a?X-Amz-Signature=abc&b=1", "GET https://host/a?X-Amz-Signature=***&b=1"),
        ("unix:///run/redis?password=abc", "unix:///run/redis?password=***"),
        ("at host/fleet?sentinel_password=abc", "at host/fleet?sentinel_password=***"),
        ("key dummy/secret+key is wrong", "key *** is wrong"),
        ("s3://bucket/models@v2/a.onnx in us-east-1", "s3://bucket/models@v2/a.onnx in us-east-1"),
    ],
)
def test_redaction(monkeypatch, text, expected):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy/secret+key")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    assert redact(text) == expected


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:1",
        "redis://:hunter/2@127.0.0.1:1",
        "amqp://:hunter@127.0.0.1",
        "redis://127.0.0.1:1?hunter=2",
        "redis+sentinel://:hunter@127.0.0.1:1",
        "redis+sentinel://:hunter/2@127.0.0.1:1/fleet",
        "redis+sentinel://127.0.0.1:1,/fleet?sentinel_password=hunter",
    ],
)
def test_a_malformed_address_is_not_quoted(url):
    with pytest.raises(OptionError, match="BURNISH_REDIS_URL") as refusal:
        Connection(load_settings(redis_url=url))
    assert "hunter" not in str(refusal.value)


def test_a_sentinel_address_with_tls():
    url = "rediss+sentinel://me:p%2Fw@127.0.0.1,[::1]:7/my%20fleet/2?sentinel_password=other&ssl_ca_certs=ca.pem"
    address = read_address(load_settings(redis_url=url))
    assert str(address) == "127.0.0.1:26379,[::1]:7/my fleet"
    assert address.parameters == {"username": "me", "password": "p/w", "db": 2, "ssl_ca_certs": "ca.pem"}
    for_sentinels = {"password": "other", "ssl": True, "ssl_ca_certs": "ca.pem", "ssl_cert_reqs": "required"}
    assert address.sentinel_parameters.items() >= for_sentinels.items()


def test_a_wrong_setting_is_named_as_it_was_given(monkeypatch):
    with pytest.raises(OptionError, match="--time-limit"):
        load_settings(time_limit=0)
    monkeypatch.setenv("BURNISH_LEASE_SECONDS", "soon")
    with pytest.raises(OptionError, match="BURNISH_LEASE_SECONDS"):
        load_settings()
