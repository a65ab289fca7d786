"""A store that is a prefix in S3, Google Cloud Storage or Azure Blob Storage."""

import errno
import os
import re
import threading
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import obstore
from obstore.exceptions import BaseError, InvalidPathError, PermissionDeniedError, UnauthenticatedError
from obstore.store import ObjectStore, from_url

from ckptd.remote import aws, azure
from ckptd.remote.manifest import RECORDS
from ckptd.remote.protocol import (
    PART_BYTES,
    Chunk,
    ColdError,
    Entry,
    OddKeyError,
    RefusedError,
    Store,
    StoreError,
    parts_of,
)

T = TypeVar("T")

# Scaleway allows 1,000 parts, so the parts of a very large file grow. Fewer are then sent at once.
_MAX_PARTS = 1000
# S3 copies no larger object by itself in one request.
_MAX_COPIED_BYTES = 5 << 30
_BYTES_IN_FLIGHT = 48 << 20
_DELETES_AT_ONCE = 16
# How long a busy store is waited for. A longer outage fails the job, which the daemon tries again.
PATIENCE = timedelta(seconds=90)
_BACKOFF = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=5), "base": 2}
# A server says nothing while it receives, so only a request with a small body can be given up for silence.
_WHOLE_REQUEST, _SILENCE = timedelta(minutes=10), timedelta(seconds=30)
# S3's checksums, the cheapest first, each with a value that is wrong for the probe's bytes.
_WRONG_CHECKSUMS = {"CRC64NVME": b64encode(bytes(8)).decode(), "SHA256": b64encode(bytes(32)).decode()}
_PROBE = b"ckptd"
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS)")
_REFUSAL = re.compile(r"\b40[13] (Forbidden|Unauthorized)|NoSuchBucket|ContainerNotFound|ExpiredToken")
_BUSY = re.compile(r"status code: (429|5\d\d)")
_COLD = re.compile(r"InvalidObjectState|BlobArchived")
_MISMATCH = re.compile(r"BadDigest|ChecksumMismatch")
_ODD = re.compile(r"[\x00-\x1f\x7f]|(^|/)\.{0,2}(/|$)")
# A key must be UTF-8 with no control character. Others become %XX, and so does a % that looks like that.
_UNFIT = re.compile(r"[\x00-\x1f\x7f\udc80-\udcff]|%(?=[0189A-F][0-9A-F]|7F|25)")
_ESCAPED = re.compile(r"%(?:[0189A-F][0-9A-F]|7F|25)")


def _escaped(path: str) -> str:
    return _UNFIT.sub(lambda found: f"%{os.fsencode(found[0])[0]:02X}", path)


def _unescaped(key: str) -> str:
    return _ESCAPED.sub(lambda found: unquote(found[0], errors="surrogateescape"), key)


def _cause(error: Exception) -> str:
    """An error without what may be secret: a server echoes the signed request, and a URL may hold a token."""
    text, _, details = str(error).partition("\n\nDebug source")
    if code := re.search(r"<Code>([^<]*)</Code>", text):
        message = re.search(r"<Message>([^<\n]*)", text)
        text = f"{code[1]}: {message[1]}" if message else code[1]
    else:
        # The operating system's own words, such as "Connection refused", are only among the details.
        causes = re.findall(r'message: "([^"]*)"', details)[-1:]
        text = ": ".join([re.sub(r"\?\S+|(?<=//)[^/\s]*@", "", text.partition("\n")[0]), *causes])
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.match(name) and len(value) > 3:
            text = text.replace(value, f"${name}")
    return text


def _failure(request: Callable[[], object]) -> str:
    try:
        request()
    except (BaseError, StoreError, FileNotFoundError) as error:
        return str(error)
    return ""


class BucketStore:
    def __init__(self, location: str) -> None:
        self.location = location
        self._scheme, _, rest = location.partition("://")
        self._bucket, _, prefix = rest.partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._options = azure.store_options() if self._scheme == "az" else {}
        self._options |= aws.store_options(self._bucket) if self._scheme == "s3" else {}
        self._client = cache(self._connect)
        # By whether an upload is in parts: the checksum that the store was seen to check, if any.
        self._checksums: dict[bool, str] = {}
        self._lock = threading.Lock()

    def _connect(self, *, is_patient: bool, checksum: str = "", **client: Any) -> ObjectStore:
        """A client that is not patient only bridges a dropped connection."""
        # Plain HTTP is used only where the user's endpoint asks for it.
        client |= {"allow_http": True, "timeout": _WHOLE_REQUEST, **self._options.get("client_options", {})}
        client |= {} if is_patient else {"read_timeout": _SILENCE}
        retries = {"max_retries": 1000 if is_patient else 3, "retry_timeout": PATIENCE, "backoff": _BACKOFF}
        options: dict[str, Any] = self._options | {"client_options": client, "retry_config": retries}
        options |= {"checksum_algorithm": checksum} if checksum else {}
        store: ObjectStore = from_url(f"{self._scheme}://{self._bucket}", **options)
        return store

    def _ask(self, request: Callable[[ObjectStore], T], checksum: str = "") -> T:
        """A store that cannot be reached fails at once. One that says that it is busy is waited for."""
        try:
            return request(self._client(is_patient=False, checksum=checksum))
        except BaseError as error:
            if not _BUSY.search(str(error)):
                raise
        return request(self._client(is_patient=True, checksum=checksum))

    def _key(self, key: str) -> str:
        return _escaped(self._prefix + key)

    @contextmanager
    def _errors(self, key: str = "") -> Iterator[None]:
        """Only a request for one `key` can find that something is absent."""
        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            if _COLD.search(str(error)):
                raise ColdError(
                    f"{self.location}/{key} is in cold storage: restore it with the store's own tools"
                ) from None
            is_refused = isinstance(error, PermissionDeniedError | UnauthenticatedError)
            if is_refused or _REFUSAL.search(str(error)):
                advice = "check the bucket's name, and the credentials in the environment"
                raise RefusedError(f"{self.location} refuses access ({_cause(error)}): {advice}") from None
            if key and isinstance(error, FileNotFoundError):
                raise FileNotFoundError(errno.ENOENT, "No such object", f"{self.location}/{key}") from None
            raise StoreError(f"{self.location} cannot be used: {_cause(error)}") from None

    def _is_checked(self, algorithm: str, in_parts: bool) -> bool:
        """Some servers take any checksum. So a few bytes are sent with a wrong one, and with the right."""
        name, wrong = f"{RECORDS}/probe-{os.urandom(6).hex()}", _WRONG_CHECKSUMS[algorithm]
        send = partial(obstore.put, path=self._key(name), file=_PROBE, use_multipart=in_parts)
        if in_parts:
            refusal = _failure(lambda: aws.send_part(self._bucket, self._key(name), _PROBE, algorithm, wrong))
        else:
            header = {f"x-amz-checksum-{algorithm}": wrong}
            refusal = _failure(lambda: send(self._connect(is_patient=False, default_headers=header)))
        is_checked = bool(_MISMATCH.search(refusal)) and not _failure(lambda: self._ask(send, algorithm))
        self.delete([name])
        return is_checked

    def _checksum(self, size: int) -> str:
        """obstore can send checksums only to S3."""
        in_parts = size > PART_BYTES
        with self._lock:
            if in_parts not in self._checksums:
                checked = (each for each in _WRONG_CHECKSUMS if self._is_checked(each, in_parts))
                self._checksums[in_parts] = next(checked, "") if self._scheme == "s3" else ""
            return self._checksums[in_parts]

    def checks(self, size: int) -> bool:
        return bool(self._checksum(size))

    def put(self, key: str, chunks: Iterator[Chunk], size: int, like: Sequence[Path]) -> None:
        with self._errors():
            checksum, path = self._checksum(size), self._key(key)
            if size > PART_BYTES:
                # An upload in parts cannot be resumed, so each part is tried for as long as possible.
                client = self._client(is_patient=True, checksum=checksum)
                part = max(PART_BYTES, -(-size // _MAX_PARTS))
                at_once = max(2, _BYTES_IN_FLIGHT // part)
                obstore.put(client, path, chunks, chunk_size=part, max_concurrency=at_once)
                return
            send = partial(obstore.put, path=path, file=b"".join(chunks), use_multipart=False)
            if size < PART_BYTES // 32:
                self._ask(send, checksum)
            else:
                send(self._client(is_patient=True, checksum=checksum))

    def copy(self, source: Store, source_key: str, key: str, size: int) -> bool:
        assert isinstance(source, BucketStore)
        if size > _MAX_COPIED_BYTES:
            self.put(key, parts_of(source, source_key, size), size, ())
            return False
        with self._errors(source_key):
            obstore.copy(self._client(is_patient=True), source._key(source_key), self._key(key))
        return True

    def names(self) -> list[str]:
        with self._errors(), suppress(InvalidPathError):
            found = self._ask(partial(obstore.list_with_delimiter, prefix=self._key("").rstrip("/")))
            return [_unescaped(each).rpartition("/")[2] for each in found["common_prefixes"]]
        return sorted({key.partition("/")[0] for key in self.entries() if "/" in key})

    def read(self, key: str, start: int, end: int) -> Chunk:
        with self._errors(key):
            try:
                return memoryview(
                    self._ask(partial(obstore.get_range, path=self._key(key), start=start, end=end))
                )
            except BaseError as error:
                # As a file does, an object that ends before the range gives nothing.
                if "InvalidRange" not in str(error):
                    raise
                return b""

    def entry(self, key: str) -> Entry | None:
        with suppress(FileNotFoundError), self._errors(key):
            return _entry(self._ask(partial(obstore.head, path=self._key(key))))
        return None

    def _listing(self, directory: str) -> dict[str, Entry]:
        try:
            objects = self._ask(lambda client: obstore.list(client, directory).collect())
            return {each["path"]: _entry(each) for each in objects}
        except InvalidPathError as error:
            # obstore gives up a whole listing for one key with a control character or an empty name in it.
            if self._scheme != "s3":
                raise OddKeyError(
                    f"{self.location} cannot be listed ({_cause(error)}): rename that"
                ) from None
        found = aws.entries(self._bucket, f"{directory}/" if directory else "")
        return {key: entry for key, entry in found.items() if not _ODD.search(key)}

    def entries(self, directory: str = "") -> dict[str, Entry]:
        with self._errors():
            return {
                path.removeprefix(self._prefix): entry
                for key, entry in self._listing(self._key(directory).rstrip("/")).items()
                if (path := _unescaped(key)).startswith(self._prefix)
            }

    def delete(self, keys: Sequence[str]) -> None:
        def delete(key: str) -> None:
            with suppress(FileNotFoundError), self._errors(key):
                self._ask(partial(obstore.delete, paths=self._key(key)))

        with ThreadPoolExecutor(_DELETES_AT_ONCE) as pool:
            list(pool.map(delete, keys))

    def abort(self, sizes: dict[str, int]) -> None:
        keys = [self._key(key) for key, size in sizes.items() if size > PART_BYTES]
        if keys and self._scheme == "s3":
            aws.abort_uploads(self._bucket, keys)


def _entry(meta: Any) -> Entry:
    # Some servers quote the tag in one kind of answer and not in another.
    return Entry(meta["size"], (meta["e_tag"] or str(meta["last_modified"])).strip('"'))
