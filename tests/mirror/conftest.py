import os

import pytest

from tests.mirror.server import MISSING, Minio, environment, minio_program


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


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.slow)])
def to(request, tmp_path):
    """A mirror of each kind."""
    return request.getfixturevalue("bucket").url if request.param == "s3" else str(tmp_path / "mirror")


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
