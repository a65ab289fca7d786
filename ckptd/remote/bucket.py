"""A store that is a prefix in S3, Google Cloud Storage or Azure Blob Storage."""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import obstore
from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import ObjectStore, from_url

from ckptd.remote import aws
from ckptd.remote.protocol import PART_BYTES, Chunk, Entry, RefusedError, Store, StoreError, parts_of

# S3 allows 10,000 parts, so only the parts of a very large file grow. Fewer are then sent at once.
_MAX_PARTS = 9900
# S3 copies no larger object by itself in one request.
_MAX_COPIED_BYTES = 5 << 30
_BYTES_IN_FLIGHT = 48 << 20
# These retries bridge a dropped connection. A longer outage fails the job, which the daemon tries again.
_RETRIES = {
    "max_retries": 3,
    "retry_timeout": timedelta(minutes=2),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=2), "base": 2},
}
# A server says nothing while it receives, so only a request with a small body can be given up for silence.
_WHOLE_REQUEST, _SILENCE = timedelta(minutes=10), timedelta(seconds=30)
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS)")
_REFUSAL = re.compile(r"\b40[13] (Forbidden|Unauthorized)|NoSuchBucket|ContainerNotFound")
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


class BucketStore:
    def __init__(self, location: str) -> None:
        self.location = location
        self._scheme, _, rest = location.partition("://")
        self._bucket, _, prefix = rest.partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        with self._errors():
            self._options = aws.store_options() if self._scheme == "s3" else {}
            self._client = self._connect(read_timeout=_SILENCE)

    def _connect(self, **limits: timedelta) -> ObjectStore:
        # Plain HTTP is used only where the user's endpoint asks for it.
        client = {"allow_http": True, "timeout": _WHOLE_REQUEST, **limits}
        options: dict[str, Any] = {"client_options": client, "retry_config": _RETRIES, **self._options}
        store: ObjectStore = from_url(f"{self._scheme}://{self._bucket}", **options)
        return store

    @cached_property
    def _patient_client(self) -> ObjectStore:
        return self._connect()

    def _key(self, key: str) -> str:
        return _escaped(self._prefix + key)

    @contextmanager
    def _errors(self, key: str = "") -> Iterator[None]:
        """Only a request for one `key` can find that something is absent."""
        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            is_refused = isinstance(error, PermissionDeniedError | UnauthenticatedError)
            if is_refused or _REFUSAL.search(str(error)):
                advice = "check the bucket's name, and the credentials in the environment"
                raise RefusedError(f"{self.location} refuses access ({_cause(error)}): {advice}") from None
            if key and isinstance(error, FileNotFoundError):
                raise FileNotFoundError(errno.ENOENT, "No such object", f"{self.location}/{key}") from None
            raise StoreError(f"{self.location} cannot be used: {_cause(error)}") from None

    def put(self, key: str, chunks: Iterator[Chunk], size: int, like: Sequence[Path]) -> None:
        if size <= PART_BYTES:
            data = b"".join(chunks)
            client = self._client if size < PART_BYTES // 32 else self._patient_client
            with self._errors():
                obstore.put(client, self._key(key), data, use_multipart=False)
            return
        part = max(PART_BYTES, -(-size // _MAX_PARTS))
        at_once = max(1, _BYTES_IN_FLIGHT // part)
        with self._errors():
            obstore.put(
                self._patient_client, self._key(key), chunks, chunk_size=part, max_concurrency=at_once
            )

    def copy(self, source: Store, source_key: str, key: str, size: int) -> None:
        assert isinstance(source, BucketStore)
        if size > _MAX_COPIED_BYTES:
            self.put(key, parts_of(source, source_key, size), size, ())
            return
        with self._errors(source_key):
            obstore.copy(self._patient_client, source._key(source_key), self._key(key))

    def names(self) -> list[str]:
        with self._errors():
            found = obstore.list_with_delimiter(self._client, self._key("").rstrip("/"))
        return [_unescaped(each).rpartition("/")[2] for each in found["common_prefixes"]]

    def read(self, key: str, start: int, end: int) -> Chunk:
        with self._errors(key):
            try:
                return memoryview(obstore.get_range(self._client, self._key(key), start=start, end=end))
            except BaseError as error:
                # As a file does, an object that ends before the range gives nothing.
                if "InvalidRange" not in str(error):
                    raise
                return b""

    def entry(self, key: str) -> Entry | None:
        with suppress(FileNotFoundError), self._errors(key):
            return _entry(obstore.head(self._client, self._key(key)))
        return None

    def entries(self, directory: str = "") -> dict[str, Entry]:
        with self._errors():
            batches = obstore.list(self._client, self._key(directory).rstrip("/"), chunk_size=1000)
            return {
                path.removeprefix(self._prefix): _entry(each)
                for batch in batches
                for each in batch
                if (path := _unescaped(each["path"])).startswith(self._prefix)
            }

    def delete(self, keys: Sequence[str]) -> None:
        # S3 takes many keys in one request and minds no absent one. The others stop at the first of those.
        for batch in [keys] if self._scheme == "s3" and keys else [[key] for key in keys]:
            with suppress(FileNotFoundError), self._errors(batch[0]):
                obstore.delete(self._client, list(map(self._key, batch)))

    def abort(self, sizes: dict[str, int]) -> None:
        keys = [self._key(key) for key, size in sizes.items() if size > PART_BYTES]
        if keys and self._scheme == "s3":
            aws.abort_uploads(self._bucket, keys)


def _entry(meta: Any) -> Entry:
    # Some servers quote the tag in one kind of answer and not in another.
    return Entry(meta["size"], (meta["e_tag"] or str(meta["last_modified"])).strip('"'))
