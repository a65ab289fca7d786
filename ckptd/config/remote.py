"""Where copies go: the URL of an object store, or a directory."""

import os
import re
from importlib.util import find_spec

from ckptd.config.location import local_path
from ckptd.model.copies import is_url
from ckptd.model.errors import UsageError
from ckptd.model.text import install_hint

_SCHEMES = ("s3", "gs", "az")
# A run may have a question mark in its name. These are the queries that clients of object stores are given.
_QUERY = re.compile(
    r"(?i)^[^/]*\?|\?(.*&)?[\w-]*(sig|signature|key|key_?id|secret|token|credential|region|endpoint)="
)


def location_of(given: str | os.PathLike[str]) -> str:
    """A URL in its one spelling, or an absolute path."""
    text = os.fspath(given)
    if not is_url(text):
        if not text.strip():
            raise UsageError("the location is empty: write a URL such as s3://bucket/lab, or a directory")
        return os.path.abspath(local_path(text))
    scheme, _, rest = text.strip().partition("://")
    if scheme.lower() == "file" and rest.startswith("/"):
        return os.path.abspath(rest)
    # The URL is not repeated here, since these are the places where people put a secret.
    if "@" in rest.partition("/")[0] or _QUERY.search(rest) or re.match(r"[^/]*:[^@]*@", rest):
        raise UsageError("a URL may hold no credentials and no query: put those in the environment")
    if scheme.lower() not in _SCHEMES:
        raise UsageError(
            f"{scheme}:// is a URL that ckptd cannot use: write s3://, gs://, az:// or a directory. "
            "The address of an S3 server goes in AWS_ENDPOINT_URL"
        )
    bucket, *names = rest.split("/")
    if not re.fullmatch(r"[\w.-]+", bucket) or {".", ".."} & set(names):
        raise UsageError(f"{text} is not a bucket and a path in it: write it like {scheme}://bucket/lab")
    return "/".join([f"{scheme.lower()}://{bucket}", *filter(None, names)])


def require_extra(location: object) -> None:
    if is_url(location) and not (find_spec("obstore") and find_spec("boto3")):
        raise UsageError(f"{location} needs obstore and boto3: {install_hint('cloud')}")
