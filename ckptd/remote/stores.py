"""Opens the store at a location."""

from pathlib import Path

from ckptd.config.remote import location_of, require_extra
from ckptd.model.copies import is_url
from ckptd.remote.directory import DirectoryStore
from ckptd.remote.protocol import Store


def open_store(location: str) -> Store:
    if not is_url(location := location_of(location)):
        return DirectoryStore(Path(location))
    require_extra(location)
    from ckptd.remote.bucket import BucketStore

    return BucketStore(location)
