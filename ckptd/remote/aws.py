"""What S3 needs of boto3: profiles, and aborting uploads. It is slow to load, so it is used for no more."""

import os
from collections.abc import Sequence
from typing import Any

from ckptd.remote.protocol import RefusedError, StoreError

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}


def _has_profiles() -> bool:
    files = (os.path.expanduser(os.environ.get(name, default)) for name, default in _FILES.items())
    return bool(os.environ.get("AWS_PROFILE")) or any(map(os.path.isfile, files))


def _session() -> Any:
    import boto3

    return boto3.Session(region_name=os.environ.get("AWS_REGION"))


def store_options() -> dict[str, Any]:
    """What obstore does not find in the environment by itself."""
    # Every object is read back and compared, so hashing it once more for the signature would add nothing.
    options: dict[str, Any] = {"unsigned_payload": True}
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        options["endpoint"] = endpoint.rstrip("/")
    if not _has_profiles():
        return options
    from botocore.exceptions import BotoCoreError, ClientError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = _session()
        if session.get_credentials() is None:
            raise RefusedError("no AWS credentials were found: set AWS_PROFILE, or AWS_ACCESS_KEY_ID")
        options["credential_provider"] = Boto3CredentialProvider(session)
        # The provider passes on a profile's region, but not its endpoint.
        return {"endpoint": session.client("s3").meta.endpoint_url, **options}
    except (BotoCoreError, ClientError) as error:
        raise RefusedError(f"the AWS profile cannot be used: {error}") from None


def abort_uploads(bucket: str, keys: Sequence[str]) -> None:
    """Abort the unfinished multipart uploads of these keys. Some servers find one only by its whole key."""
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        limits = Config(connect_timeout=10, read_timeout=30, retries={"max_attempts": 2})
        client = _session().client("s3", config=limits)
        for key in keys:
            for page in client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=key):
                for upload in page.get("Uploads", ()):
                    if upload["Key"] == key:
                        client.abort_multipart_upload(Bucket=bucket, Key=key, UploadId=upload["UploadId"])
    except ClientError as error:
        # A key that may not abort uploads can still make copies. The bucket's lifecycle rule cleans up then.
        if (code := error.response["Error"]["Code"]) not in (
            "AccessDenied",
            "NoSuchUpload",
            "NotImplemented",
        ):
            raise StoreError(f"unfinished uploads to s3://{bucket} cannot be aborted: {code}") from None
    except BotoCoreError as error:
        raise StoreError(f"unfinished uploads to s3://{bucket} cannot be aborted: {error}") from None
