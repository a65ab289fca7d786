"""The one test of whether a loose file, or a setting, may leave its run."""

import re
from pathlib import Path

from ckptd.system.acl import readers_of

# Hydra keeps a run's settings in a hidden directory of this name.
HYDRA = ".hydra"
_CHUNK_BYTES, _OVERLAP_BYTES = 4 << 20, 4096

# The last word of a setting that always holds a credential, and of one that may, as `wandb_key` does
# and `label_key` does not.
_ALWAYS = r"secrets?|passw(?:or)?d|passphrase|credentials?|webhook(?:_?url)?|authorization|connection_?string"
_MAYBE = r"token|key|auth|sas|pat|pass|pwd"
_OF_A_SERVICE = r"api|access|auth|account|private|secret|session|bearer|refresh|license|hf|hub|wandb"
_SURE_NAME = re.compile(rf"(?:{_ALWAYS}|(?:{_OF_A_SERVICE})[-_. ]?(?:token|key))$", re.IGNORECASE)
_LIKELY_NAME = re.compile(rf"(?i:(?:^|[^a-z])(?:{_MAYBE}))$|[a-z](?:Token|Key)$")
# Nothing, a switch, a reference such as `${oc.env:KEY}`, a path, or a mark such as `<pad>` or `[CLS]`.
_NO_VALUE = re.compile(r"(?i:null|none|true|false|yes|no)$|[^A-Za-z0-9]|$")
# A number, or words such as `val/top1`. No service hands out a credential of that form.
_PLAIN_VALUE = re.compile(
    r"[-+\d.e]{1,24}[a-zA-Z%]{0,2}|[A-Za-z]{1,16}\d{0,3}(?:[_./@ ]+[A-Za-z]{0,16}\d{0,3})*"
)
# These show a credential wherever they stand: a private key, a password in a URL, a signed URL, a token.
_SHAPES = (
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY",
    r"://[^\s/:@]{0,100}:[^\s/@$<{*][^\s/@]{0,200}@",
    r"=(?<=[?&]sig=)[\w%]{20}",
    r"hf_(?<!\whf_)[A-Za-z0-9]{30}",
    r"gh(?<!\wgh)[pousr]_[A-Za-z0-9]{30}",
    r"sk-(?<![\w-]sk-)[\w-]{32}",
    r"A[KS]IA[A-Z0-9]{16}\b",
    r"Bearer [\w.-]{20}",
)
_SHAPE = tuple(map(re.compile, _SHAPES))
# The end of a name and its value, in `name: value`, `"name": "value"`, `NAME=value` or `--name value`.
_NAME_END = re.compile(rf"(?:{_ALWAYS}|{_MAYBE})(?=\\?[\"']?[ \t]*[:= ])")
_NAME_START = re.compile(r"[\w.-]*$")
_VALUE = re.compile(r"""(\\?["'])?[ \t]*([:= ])[ \t]*\\?["']?([^\s"'\\,;)}]*)""")


def is_credential(name: str, value: object) -> bool:
    text = str(value)
    if any(shape.search(text) for shape in _SHAPE):
        return True
    if _NO_VALUE.match(text) and not (_SURE_NAME.search(name) and re.match(r"[!#%&+@^]\S{3}", text)):
        return False
    return bool(_SURE_NAME.search(name) or (_LIKELY_NAME.search(name) and not _PLAIN_VALUE.fullmatch(text)))


def _holds_credential(text: str) -> bool:
    if any(shape.search(text) for shape in _SHAPE):
        return True
    for end in _NAME_END.finditer(text.lower()):
        start = _NAME_START.search(text, max(0, end.start() - 40), end.end())
        if start and (setting := _VALUE.match(text, end.end())):
            is_quoted, separator, value = setting.groups()
            # A vocabulary has `"password": 20786`, and a sentence has words with spaces between them.
            is_setting = (
                start[0].startswith("--") if separator == " " else not (is_quoted and value.isdigit())
            )
            if is_setting and is_credential(start[0], value):
                return True
    return False


def why_private(path: Path) -> str | None:
    """Why a file must stay where it is, if it must. Nobody asks this of a checkpoint's own parts."""
    if path.name.startswith(".") and path.name != HYDRA:
        return "it is hidden"
    own, directory = readers_of(path), readers_of(path.parent)
    is_open_to_all = own.read_bits & 0o044 == 0o044
    if directory.read_bits & ~own.read_bits & 0o044 or not (is_open_to_all or directory.named <= own.named):
        return "it is more private than its directory"
    if path.is_dir():
        return None
    if _SURE_NAME.search(path.stem):
        return "its name says that it holds credentials"
    with open(path, "rb") as file:
        text = ""
        while chunk := file.read(_CHUNK_BYTES):
            # Latin-1 gives each byte a character, so that a binary log is searched too.
            if _holds_credential(text := text[-_OVERLAP_BYTES:] + chunk.decode("latin-1")):
                return "it holds a credential"
    return None
