"""Real MinIO and Azurite servers on loopback, and environments that point a client at them alone."""

import base64
import hashlib
import hmac
import http.client
import http.server
import os
import shutil
import socket
import subprocess
import threading
import urllib.request
from contextlib import closing, suppress
from email.utils import formatdate

from tests.support import wait_for

KEY, SECRET = "ckptd-test-key", "ckptd-test-secret-0123456789"
MISSING = "MinIO is not installed: put `minio` on PATH, or name it in CKPTD_TEST_MINIO"

NO_AZURITE = "Azurite is not installed: put `azurite-blob` on PATH, or name it in CKPTD_TEST_AZURITE"


def azurite_program():
    return shutil.which(os.environ.get("CKPTD_TEST_AZURITE", "azurite-blob"))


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


class Azurite:
    ACCOUNT, KEY = "ckptdtest", base64.b64encode(SECRET.encode()).decode()

    def __init__(self, directory):
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}/{self.ACCOUNT}"
        self.connection = f"AccountName={self.ACCOUNT};AccountKey={self.KEY};BlobEndpoint={self.endpoint};"
        command = [azurite_program(), "--blobHost", "127.0.0.1", "--blobPort", str(self.port)]
        command += ["--silent", "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
        settings = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{self.ACCOUNT}:{self.KEY}"}
        self.process = subprocess.Popen(command, cwd=directory, env=settings, stdout=subprocess.DEVNULL)
        wait_for(self._is_ready, "Azurite")

    def _is_ready(self):
        assert self.process.poll() is None, "Azurite has ended"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def put(self, path, query="", **headers):
        """A request with no body, signed with the account's key."""
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06", **headers}
        lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in sorted(headers.items()))]
        lines += [f"/{self.ACCOUNT}/{self.ACCOUNT}/{path}", *query.replace("=", ":").split()]
        signature = hmac.digest(SECRET.encode(), "\n".join(lines).encode(), hashlib.sha256)
        headers["Authorization"] = f"SharedKey {self.ACCOUNT}:{base64.b64encode(signature).decode()}"
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("PUT", f"/{self.ACCOUNT}/{path}?{query}", headers=headers)
            assert connection.getresponse().status in (200, 201)

    def kill(self):
        self.process.kill()
        self.process.wait()


class _Relayed(http.server.BaseHTTPRequestHandler):
    def forward(self):
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.behind)) as connection:
            connection.request(self.command, self.path, self.body, dict(self.headers))
            answer = connection.getresponse()
            return answer.status, answer.getheaders(), answer.read()

    def _answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault := self.server.fault(self):
            status, headers, data = fault[0], [], f"<Error><Code>{fault[1]}</Code></Error>".encode()
        else:
            status, headers, data = self.forward()
            self.server.passed.append((self.command, self.path))
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer


class Relay(http.server.ThreadingHTTPServer):
    """Stands before a server. `fault` may change a request, or give a status and a code to answer it with."""

    request_queue_size = 128

    def __init__(self, behind):
        super().__init__(("127.0.0.1", 0), _Relayed)
        self.behind, self.fault, self.passed = behind, lambda request: None, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def count(self, method, part_of_path):
        return sum(each == method and part_of_path in path for each, path in self.passed)
