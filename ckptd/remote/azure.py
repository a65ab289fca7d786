"""Azure's connection string, which obstore does not read."""

import os
from typing import Any

from ckptd.remote.protocol import RefusedError

_VARIABLE = "AZURE_STORAGE_CONNECTION_STRING"
_OPTIONS = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
    "usedevelopmentstorage": "use_emulator",
}


def store_options() -> dict[str, Any]:
    if not (text := os.environ.get(_VARIABLE)):
        return {}
    pairs = (each.partition("=") for each in text.split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    options = {option: fields[name] for name, option in _OPTIONS.items() if name in fields}
    if options.keys().isdisjoint(("account_name", "endpoint", "use_emulator")):
        raise RefusedError(f"{_VARIABLE} has neither AccountName nor BlobEndpoint: copy it whole, in quotes")
    if "endpoint" in options:
        # A string with a signature names its account only there.
        options.setdefault("account_name", options["endpoint"].partition("://")[2].partition(".")[0])
    elif "account_name" in options:
        scheme = fields.get("defaultendpointsprotocol", "https")
        suffix = fields.get("endpointsuffix", "core.windows.net")
        options["endpoint"] = f"{scheme}://{options['account_name']}.blob.{suffix}"
    return options
