"""A real MinIO server on loopback, and the environment that points a client at it and at nothing else."""

import os
import shutil
import socket
import subprocess
import urllib.request
from contextlib import suppress

from tests.support import wait_for

KEY, SECRET = "ckptd-test-key", "ckptd-test-secret-0123456789"
MISSING = "MinIO is not installed: put `minio` on PATH, or name it in CKPTD_TEST_MINIO"


def minio_program():
    return shutil.which(os.environ.get("CKPTD_TEST_MINIO", "minio"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(port):
    """With static keys and an endpoint, no client asks a cloud's metadata address."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class Minio:
    def __init__(self, directory):
        self.directory, self.port = directory, free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.process = self._client = None

    def start(self):
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "HOME": str(self.directory),
        }
        address = f"127.0.0.1:{self.port}"
        command = [minio_program(), "server", "--quiet", "--address", address, self.directory / "data"]
        self.process = subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL)
        wait_for(self._is_ready, "MinIO")

    def _is_ready(self):
        assert self.process.poll() is None, "MinIO has ended"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"{self.endpoint}/minio/health/cluster", timeout=5):
            return True
        return False

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def client(self):
        """boto3, which shares no code with the client under test."""
        import boto3

        if self._client is None:
            session = boto3.Session(KEY, SECRET, region_name="us-east-1")
            self._client = session.client("s3", endpoint_url=self.endpoint)
        return self._client
