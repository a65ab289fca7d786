"""What S3 needs of boto3, since obstore lacks it. It is slow to load, so it is used for no more."""

import os
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from ckptd.model.errors import explained
from ckptd.remote.protocol import Entry, RefusedError, StoreError

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
# obstore asks again for keys that last no longer than this, and botocore renews them before they expire.
_KEYS_LAST = timedelta(minutes=5)


def _has_profiles() -> bool:
    files = (os.path.expanduser(os.environ.get(name, default)) for name, default in _FILES.items())
    return bool(os.environ.get("AWS_PROFILE")) or any(map(os.path.isfile, files))


def _session() -> Any:
    import boto3

    return boto3.Session(region_name=os.environ.get("AWS_REGION"))


def _trusting(bundle: str | None) -> dict[str, Any]:
    if not bundle:
        return {}
    try:
        ssl.create_default_context(cafile=(path := Path(bundle).expanduser()))
        return {"client_options": {"root_certificate": path.read_bytes()}}
    except OSError as error:
        raise RefusedError(f"the CA bundle {bundle} cannot be used: {explained(error)}") from None


def store_options(bucket: str) -> dict[str, Any]:
    """What obstore does not find in the environment by itself."""
    # Every object has a checksum or is read back, so a hash for the signature would add nothing.
    # Not every server can delete many objects in one request.
    options: dict[str, Any] = {"unsigned_payload": True, "disable_bulk_delete": True}
    options |= _trusting(os.environ.get("AWS_CA_BUNDLE"))
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        options["endpoint"] = endpoint.rstrip("/")
    return _profile_options(bucket, options) if _has_profiles() else options


def _profile_options(bucket: str, from_environment: dict[str, Any]) -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError, ClientError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = _session()
        if session.get_credentials() is None:
            raise RefusedError("no AWS credentials were found: set AWS_PROFILE, or AWS_ACCESS_KEY_ID")
        client = session.client("s3").meta
        # The provider passes on a profile's region, and nothing else of it.
        options = {
            "credential_provider": Boto3CredentialProvider(session, ttl=_KEYS_LAST),
            "endpoint": client.endpoint_url,
            **_trusting(session._session.get_config_variable("ca_bundle")),
            **from_environment,
        }
    except (BotoCoreError, ClientError) as error:
        raise RefusedError(f"the AWS profile cannot be used: {error}") from None
    if (client.config.s3 or {}).get("addressing_style") == "virtual":
        options["endpoint"] = options["endpoint"].replace("://", f"://{bucket}.", 1)
        options["virtual_hosted_style_request"] = True
    return options


@contextmanager
def _client(failure: str, harmless: Sequence[str] = ()) -> Iterator[Any]:
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        limits = Config(connect_timeout=10, read_timeout=30, retries={"max_attempts": 2})
        yield _session().client("s3", config=limits)
    except ClientError as error:
        if (code := error.response["Error"]["Code"]) not in harmless:
            raise StoreError(f"{failure}: {code}") from None
    except BotoCoreError as error:
        raise StoreError(f"{failure}: {error}") from None


def abort_uploads(bucket: str, keys: Sequence[str]) -> None:
    """Abort the unfinished multipart uploads of these keys. Some servers find one only by its whole key."""
    # A key that may not abort uploads can still make copies. The bucket's lifecycle rule cleans up then.
    harmless = ("AccessDenied", "NoSuchUpload", "NotImplemented")
    with _client(f"unfinished uploads to s3://{bucket} cannot be aborted", harmless) as client:
        for key in keys:
            for page in client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=key):
                for upload in page.get("Uploads", ()):
                    if upload["Key"] == key:
                        client.abort_multipart_upload(Bucket=bucket, Key=key, UploadId=upload["UploadId"])


def entries(bucket: str, prefix: str) -> dict[str, Entry]:
    """By whole key, whatever characters that has."""
    with _client(f"s3://{bucket}/{prefix} cannot be listed") as client:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        objects = (each for page in pages for each in page.get("Contents", ()))
        return {each["Key"]: Entry(each["Size"], each["ETag"].strip('"')) for each in objects}


def send_part(bucket: str, key: str, data: bytes, algorithm: str, checksum: str) -> None:
    """Send a part with the given checksum, in an upload that is then aborted."""
    from botocore.exceptions import ClientError

    with _client(f"s3://{bucket} takes no part with this checksum") as client:
        upload = {"Bucket": bucket, "Key": key}
        upload["UploadId"] = client.create_multipart_upload(**upload, ChecksumAlgorithm=algorithm)["UploadId"]
        try:
            client.upload_part(**upload, PartNumber=1, Body=data, **{f"Checksum{algorithm}": checksum})
        finally:
            with suppress(ClientError):
                client.abort_multipart_upload(**upload)
