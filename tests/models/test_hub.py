"""Pretrained weights, through the hub's real client with its default settings."""

import datetime
import ssl
from pathlib import Path

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from helpers import write
from mock_hub import as_client, mock_hub
from safetensors.numpy import save

from maskwright.models import hub as weights

pytestmark = [pytest.mark.slow, pytest.mark.lowest]

PINNED = "timm/resnet18.a1_in1k"
DOWNLOAD = """
import sys, time
time.sleep = lambda _: None  # Between the client's retries.
from maskwright.models import hub
try:
    print(hub.weights_file(sys.argv[1]))
except hub.WeightsUnavailable as error:
    print(error)
"""


def download(repository, endpoint, home, **variables):
    return as_client(DOWNLOAD, repository, endpoint=endpoint, home=home, **variables).strip()


@pytest.mark.parametrize("repository", [PINNED, "someone/encoder"])
def test_weights_come_through_xet_once_and_again_if_they_are_damaged(repository, tmp_path):
    content = weights.weights_file(PINNED).read_bytes() if repository == PINNED else save({"w": np.arange(50_000)})
    with mock_hub({f"{repository}/model.safetensors": content}) as hub:
        path = Path(download(repository, hub.address, tmp_path))
        assert (path.read_bytes() == content, any("/xorbs/" in asked for asked in hub.asked)) == (True, True)
        assert not [asked for asked in hub.asked if "telemetry" in asked]

        hub.asked.clear()
        assert (download(repository, hub.address, tmp_path), hub.asked) == (str(path), [])

        path.chmod(0o644)
        path.write_bytes(content[:-1] + b"?" * (repository == PINNED))
        assert Path(download(repository, hub.address, tmp_path)).read_bytes() == content


def test_other_bytes_than_the_pinned_ones_are_refused(tmp_path):
    with mock_hub({f"{PINNED}/model.safetensors": save({"w": np.arange(9)})}) as hub:
        assert "fails its checksum" in download(PINNED, hub.address, tmp_path)


def test_a_failed_download_names_its_cause_and_asks_for_a_pinned_revision(tmp_path):
    name = "facebook/dinov2-small"
    with mock_hub(status=403) as refusing:
        assert "refuses access (HTTP 403)" in download(name, refusing.address, tmp_path)
        assert "HF_HUB_OFFLINE is set" in download(name, refusing.address, tmp_path, HF_HUB_OFFLINE="1")
    with mock_hub({f"{name}/model.safetensors": b"a"}) as hub:
        assert "cannot be written" in download(name, hub.address, write(tmp_path / "file", "") / "home")
    assert "refused" in download(name, hub.address, tmp_path)
    downloads = {path for path in refusing.asked + hub.asked if "resolve" in path}
    assert downloads == {f"/{name}/resolve/ed25f3a31f01632728cabb09d1542f84ab7b0056/model.safetensors"}


def self_signed(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "127.0.0.1")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + datetime.timedelta(1))
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    secret = key.private_bytes(pem, form, serialization.NoEncryption())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(write(path, secret + builder.sign(key, hashes.SHA256()).public_bytes(pem)))
    return context


def test_a_fault_of_a_certificate_or_a_proxy_is_named_as_the_client_names_it(tmp_path):
    with mock_hub(tls=self_signed(tmp_path / "key.pem")) as hub, mock_hub(status=407) as proxy:
        assert "CERTIFICATE_VERIFY_FAILED" in download(PINNED, hub.address, tmp_path)
        assert "407 Proxy Authentication Required" in download(PINNED, hub.address, tmp_path, HTTPS_PROXY=proxy.address)
