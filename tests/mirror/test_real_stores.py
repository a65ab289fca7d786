"""What object stores do beyond the plain protocol: throttling, checksums, odd keys and their settings."""

import json
import os
import shutil
import ssl
import subprocess
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

import ckptd
from ckptd.model.errors import CkptdWarning
from ckptd.remote import azure
from ckptd.remote.catalogue import catalogue_of
from ckptd.remote.prefix import Prefix
from ckptd.remote.protocol import PART_BYTES, RefusedError, StoreError
from ckptd.remote.stores import open_store
from tests import support
from tests.inprocess import reconcile
from tests.mirror.server import KEY, SECRET
from tests.mirror.support import copies, mirrored, overwrite, steps, stored, train
from tests.mirror.test_remote import put

pytestmark = pytest.mark.slow

SIZES = pytest.mark.parametrize("size", [100, PART_BYTES + 100], ids=["one request", "parts"])


def uploaded(bucket, run, size):
    (run / "a.pt").write_bytes(os.urandom(size))
    return put(Prefix(open_store(f"{bucket.url}/run")), run, "a.pt")


@pytest.fixture
def profile(bucket, monkeypatch, tmp_path):
    """Writes the default profile. The environment keeps its endpoint and its keys."""
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    return lambda text: (tmp_path / "aws").write_text(f"[default]\n{text}\n")


@pytest.mark.parametrize("busy", ["partNumber=2", "list-type", "manifests/"])
def test_throttling_is_waited_out_and_no_part_is_sent_twice(run, bucket, relay, busy):
    refusals = count()
    # More than a client tries that only bridges a dropped connection.
    relay.fault = lambda request: busy in request.path and next(refusals) < 5 and (503, "SlowDown")
    uploaded(bucket, run, PART_BYTES + 1)
    assert next(refusals) > 5 and relay.count("PUT", "a.pt") == 2
    assert bucket.read("lab/run/a.pt") == (run / "a.pt").read_bytes()


@SIZES
def test_a_store_that_checks_checksums_is_not_read_back_and_keeps_no_probe(run, bucket, relay, size):
    manifest = uploaded(bucket, run, size)
    assert relay.count("GET", "a.pt") == 0
    assert bucket.objects() == [f"lab/run/.ckptd-copies/manifests/{manifest.copy.id}.json", "lab/run/a.pt"]


@SIZES
@pytest.mark.parametrize("checks", ["all", "none", "only whole objects"])
def test_a_byte_that_flips_on_the_way_never_counts(run, bucket, relay, size, checks):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    def fault(request):
        if request.command == "PUT" and "a.pt" in request.path:
            request.body = bytes([request.body[0] ^ 1]) + request.body[1:]
        if checks == "none" or (checks != "all" and "upload" in request.path):
            # The server never sees the checksum, so the request needs a new signature.
            url = f"{bucket.server.endpoint}{request.path}"
            headers = {name: request.headers[name] for name in ("Range",) if name in request.headers}
            signed = AWSRequest(request.command, url, headers, request.body)
            S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(signed)
            request.headers = signed.headers

    relay.fault = fault
    is_checked = checks == "all" or (checks != "none" and size <= PART_BYTES)
    with pytest.raises(
        StoreError, match="Mismatch|BadDigest" if is_checked else "differs from what was sent"
    ):
        uploaded(bucket, run, size)
    assert bucket.objects() == []


def test_no_upload_has_more_parts_than_the_strictest_store_takes(run, bucket, relay, monkeypatch):
    monkeypatch.setattr("ckptd.remote.bucket._MAX_PARTS", 2)
    uploaded(bucket, run, 2 * PART_BYTES + 1)
    assert relay.count("PUT", "a.pt") == 2


def test_a_server_need_not_delete_many_objects_at_once(run, bucket, relay):
    relay.fault = lambda request: request.path.endswith(("?delete", "?delete=")) and (501, "NotImplemented")
    for step in (1, 2):
        reconcile(train(run, {step: 0.1}), mirrored(bucket.url, "max_save = 1"))
    assert steps(bucket.url) == [2]


def test_a_strangers_odd_key_is_passed_over(run, bucket):
    reconcile(train(run, {1: 0.1}), mirrored(bucket.url))
    store = open_store(f"{bucket.url}/run")
    before = store.entries()
    for key in ("lab/Icon\r", "lab/run/plots/Icon\r"):
        bucket.write(key, b"x")
    assert (store.entries(), open_store(bucket.url).names()) == (before, ["run"])
    reconcile(train(run, {2: 0.1}), mirrored(bucket.url))
    assert steps(bucket.url) == [1, 2] and "lab/run/plots/Icon\r" in bucket.objects()


def test_a_strangers_odd_blob_stops_no_upload_and_no_fetch(run, azurite, container, tmp_path):
    azurite.put(f"{container.removeprefix('az://')}/run/plots/Icon%0D", **{"x-ms-blob-type": "BlockBlob"})
    for step in (1, 2):
        reconcile(train(run, {step: 0.1}), mirrored(container, "max_save = 1"))
    assert [each.step for each in copies(container)] == [2]
    with pytest.warns(CkptdWarning, match="were not looked for"):
        assert support.weight_of(ckptd.fetch(f"{container}/run", tmp_path / "new")) == 2


def only_the_first_is_cold(url, tmp_path):
    done = support.ckptd("verify", url, "--json", status=1)
    report = json.loads(done.stdout)
    assert [f"{url}/run/ckpt_1.pt is in cold storage" in each for each in report["errors"]] == [True]
    assert f"{url}/run/ckpt_2.pt" in [each["path"] for each in report["checked"]]
    assert not any(each.damage for each in catalogue_of(open_store(f"{url}/run")).manifests)
    with pytest.raises(ckptd.CkptdError, match="cold storage"):
        ckptd.fetch(f"{url}/run", tmp_path / "new", step=1)


def test_an_object_in_glacier_is_called_cold(run, bucket, relay, tmp_path):
    reconcile(train(run, {1: 0.1, 2: 0.1}), mirrored(bucket.url))
    relay.fault = lambda each: each.command == "GET" and "ckpt_1" in each.path and (403, "InvalidObjectState")
    only_the_first_is_cold(bucket.url, tmp_path)


def test_an_archived_blob_is_called_cold(run, azurite, container, tmp_path):
    reconcile(train(run, {1: 0.1, 2: 0.1}), mirrored(container))
    blob = f"{container.removeprefix('az://')}/run/ckpt_1.pt"
    azurite.put(blob, "comp=tier", **{"x-ms-access-tier": "Archive"})
    only_the_first_is_cold(container, tmp_path)


def test_keys_that_are_about_to_expire_are_renewed(bucket, relay, profile, monkeypatch, tmp_path):
    def issue(key):
        soon = (datetime.now(UTC) + timedelta(minutes=9)).isoformat()
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": SECRET, "Expiration": soon}
        (tmp_path / "keys").write_text(json.dumps(keys))

    def is_accepted():
        try:
            return store.entries() == {}
        except RefusedError:
            return False

    issue("the-first-key")
    profile(f"credential_process = cat {tmp_path / 'keys'}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    store = open_store(bucket.url)
    assert not is_accepted()
    issue(KEY)
    support.wait_for(is_accepted)


@pytest.mark.skipif(not shutil.which("openssl"), reason="it needs openssl")
@pytest.mark.parametrize("named_in", ["environment", "profile"])
def test_a_labs_own_authority_is_trusted(run, bucket, relay, profile, monkeypatch, tmp_path, named_in):
    new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"]
    signed = (
        "-CA lab.pem -CAkey lab.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    for name, flags in (("lab", ""), ("server", signed)):
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*new, *files, *flags.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    relay.socket = context.wrap_socket(relay.socket, server_side=True)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{relay.server_port}")
    with pytest.raises(StoreError):
        open_store(bucket.url).entries()
    if named_in == "profile":
        profile(f"ca_bundle = {tmp_path / 'lab.pem'}")
    else:
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "lab.pem"))
    overwrite(bucket.url, "a", b"1234")
    assert stored(bucket.url, "a") == b"1234"


@pytest.mark.parametrize(
    ("style", "start"), [("virtual", "{0}.localhost:1/a"), ("path", "localhost:1/{0}/a")]
)
def test_a_profile_says_where_the_bucket_goes_in_an_address(bucket, profile, monkeypatch, style, start):
    import obstore

    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://localhost:1")
    profile(f"s3 =\n  addressing_style = {style}")
    # Signing an address sends no request.
    address = obstore.sign(open_store(bucket.url)._client(is_patient=False), "GET", "a", timedelta(minutes=1))
    assert address.startswith(f"http://{start.format(bucket.name)}?")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (
            "DefaultEndpointsProtocol=https;AccountName=lab;AccountKey=a2V5==;EndpointSuffix=cloud.invalid",
            {"account_key": "a2V5==", "endpoint": "https://lab.blob.cloud.invalid"},
        ),
        (
            "BlobEndpoint=https://lab.blob.invalid/;SharedAccessSignature=sv=1&sig=a%3D",
            {"sas_key": "sv=1&sig=a%3D", "endpoint": "https://lab.blob.invalid/"},
        ),
    ],
)
def test_a_connection_string_names_the_account_and_its_key(monkeypatch, text, options):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    assert azure.store_options() == {"account_name": "lab", **options}


def test_a_wrong_connection_string_is_refused_and_not_repeated(run, azurite, container, monkeypatch):
    wrong = "d3Jvbmcga2V5IHRoYXQgbXVzdCBub3QgbGVhaw=="
    for text in (azurite.connection.replace(azurite.KEY, wrong), f"AccountKey={wrong}"):
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
        with pytest.raises(RefusedError) as refusal:
            copies(container)
        assert wrong not in str(refusal.value)
