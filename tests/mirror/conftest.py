import os

import pytest

from tests.mirror.server import (
    MISSING,
    NO_AZURITE,
    Azurite,
    Minio,
    Relay,
    azurite_program,
    environment,
    minio_program,
)


class Bucket:
    def __init__(self, server):
        self.server, self.client, self.name = server, server.client, f"b{os.urandom(4).hex()}"
        self.url = f"s3://{self.name}/lab"
        self.client.create_bucket(Bucket=self.name)

    def objects(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return sorted(each["Key"] for page in pages for each in page.get("Contents", ()))

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def uploads(self, key):
        """The unfinished multipart uploads of a key."""
        return self.client.list_multipart_uploads(Bucket=self.name, Prefix=key).get("Uploads", [])


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not minio_program():
        pytest.skip(MISSING)
    for library in ("obstore", "boto3"):
        pytest.importorskip(library)
    server = Minio(tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def bucket(minio, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment(minio.port).items():
        monkeypatch.setenv(name, value)
    if minio.process.poll() is not None:
        minio.start()
    return Bucket(minio)


@pytest.fixture
def relay(bucket, monkeypatch):
    with Relay(bucket.server.port) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    if not azurite_program():
        pytest.skip(NO_AZURITE)
    for library in ("obstore", "boto3"):
        pytest.importorskip(library)
    server = Azurite(tmp_path_factory.mktemp("azurite"))
    yield server
    server.kill()


@pytest.fixture
def container(azurite, monkeypatch):
    """Its URL."""
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azurite.connection)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    azurite.put(name := f"c{os.urandom(4).hex()}", "restype=container")
    return f"az://{name}/lab"


@pytest.fixture(params=["directory", *(pytest.param(each, marks=pytest.mark.slow) for each in ("s3", "az"))])
def to(request):
    """A mirror of each kind."""
    if request.param == "s3":
        return request.getfixturevalue("bucket").url
    return request.getfixturevalue("container" if request.param == "az" else "disk")


@pytest.fixture
def disk(tmp_path):
    return str(tmp_path / "mirror")


@pytest.fixture
def run(tmp_path):
    (tmp_path / "node/run").mkdir(parents=True)
    return tmp_path / "node/run"


@pytest.fixture
def new(tmp_path):
    return tmp_path / "elsewhere/run"
