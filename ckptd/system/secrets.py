"""The one test of whether a file, or a setting, may leave its run."""

import re
from collections.abc import Iterator
from pathlib import Path

from ckptd.system.acl import readers_of

# Hydra keeps a run's settings in a hidden directory of this name.
HYDRA = ".hydra"
_CHUNK_BYTES, _OVERLAP_BYTES = 4 << 20, 4096
_MAX_LABEL_LENGTH = 30

# The last word of a setting that always holds a credential, and of one that may, as `wandb_key` does
# and `label_key` does not.
_ALWAYS = r"secrets?|passw(?:or)?d|passphrase|credentials?|webhook(?:_?url)?|authorization|connection_?string"
_MAYBE = r"token|key|auth|sas|pat|pass|pwd"
_OF_A_SERVICE = r"api|access|auth|account|private|secret|session|bearer|refresh|license|hf|hub|wandb"
_SURE_NAME = re.compile(rf"(?:{_ALWAYS}|(?:{_OF_A_SERVICE})[-_. ]?(?:token|key))$", re.IGNORECASE)
_LIKELY_NAME = re.compile(rf"(?i:(?:^|[^a-z])(?:{_MAYBE}))$|[a-z](?:Token|Key)$")
# Also a plural or one of several, as `api_keys` and `api_key_2` are.
_NAMES_KEYS = re.compile(rf"(?i)(?:{_ALWAYS}|(?:{_OF_A_SERVICE})[-_. ]?(?:token|key)s?)[-_]?\d*$|^auth$")
# Nothing, a switch, a reference such as `${oc.env:KEY}`, a path, or a mark such as `<pad>` or `[CLS]`.
_NO_VALUE = re.compile(r"(?i:null|none|true|false|yes|no)$|[^A-Za-z0-9]|$")
# A number, or words such as `val/top1` or a shard's name. No service hands out a credential of that form.
_PLAIN_VALUE = re.compile(
    r"[-+\d.e]{1,24}[a-zA-Z%]{0,2}|[A-Za-z]{1,16}\d{0,3}(?:[-_./@ ]++[A-Za-z]{0,16}\d{0,6})*"
)
# What a label map, a vocabulary or a table of scores has under a key such as `reset_password`.
_LABEL = re.compile(
    r"\d{1,5}|\d*\.\d+(?:e[-+]?\d+)?|\de[-+]\d+|NaN|Infinity|[A-Z]+(?:[-_][A-Z\d]+)*|[a-zA-Z]+(?:_[a-zA-Z]+)+"
)
# These show a credential wherever they stand: a private key, a URL that grants access, a token.
_SHAPES = (
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[^\"']*?(?=-----END|[\"']|\Z)",
    r'://[^\s"/:@]{0,100}:[^\s"/@$<{*][^\s"/@]{0,200}@',
    r'://[^\s"]{0,40}?hooks?[./][^\s"]{0,200}/[\w-]{20}',
    r"=(?<=[?&]sig=)[\w%]{20}",
    r"hf_(?<!\whf_)[A-Za-z0-9]{30}",
    r"gh(?<!\wgh)[pousr]_[A-Za-z0-9]{30}",
    r"sk-(?<![\w-]sk-)(?=[\w-]{0,200}?[A-Za-z0-9]{20})[\w-]{32}",
    r"A[KS]IA[A-Z0-9]{16}\b",
    r"Bearer [\w.-]{20}",
)
_SHAPE = tuple(map(re.compile, _SHAPES))
_NAME_END = re.compile(rf"(?:{_ALWAYS}|{_MAYBE})(?=\\?[\"']?[:=,\s])")
_NAME_START = re.compile(r"[\w.-]*$")
_WORD_BEFORE = re.compile(r"[a-z] $")
# What follows a name in `name: value`, `"name": "value"` or `NAME=value`. In YAML the value may have a line
# of its own, and in a list of variables a key of its own: `{"name": "API_TOKEN", "value": "..."}`.
_ASSIGNED = (
    r"""(?:,?\s+|,)["']?value["']?[ \t]*:|:[ \t]*(?:[>|][-+]?)?\r?\n[ \t](?![ \t]*[^\s:]+:)\s*|[ \t]*[:=]"""
)
_VALUE = r"""[ \t]*\\?["']?([^\s"'\\,;)}\]]*)"""
_OF_A_SETTING = re.compile(rf"""(\\?["'])?(?:{_ASSIGNED}){_VALUE}""")
# What follows a flag on a command line, or in a list of arguments in JSON or YAML.
_OF_A_FLAG = re.compile(rf"""(\\?["'])?(?:=|\s+- |,\s*| ){_VALUE}""")
# The rest of a value, by the quote that it began with.
_REST = {
    '\\"': re.compile(r'(?:[^"\\\n]|\\[^"])*'),
    '"': re.compile(r'(?:[^"\\\n]|\\.)*'),
    "'": re.compile(r"[^'\n]*"),
}
_UNQUOTED_REST = re.compile(r"""(?:(?!,(?:\s|$))[^\n"'\\}\]])*""")

# The words in the names of a tokenizer's files.
TOKENIZER = r"vocab\w*|merges|tokens|tokenizer|tiktoken|dict|bpe|spiece|sentencepiece"
_OF_A_TOKENIZER = re.compile(rf"(?i)(?<![a-z])(?:{TOKENIZER})(?![a-z])")
# A longer word than this is encoded data.
_LONG_WORD = re.compile(r"(?<![\w+/.-])[\w+/.-]{20,300}(?![\w+/.-])")
# These settings label something, such as a run, and their values may well be random.
_NAMES_A_LABEL = re.compile(r"(?i)(?:(?<![a-z])id|(?-i:Id)|name|dir|path|hash|digest|sum)\W{1,8}$")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
# A larger file is a vocabulary or a table, whose entries may look like anything.
MAX_SETTINGS_BYTES = 256 << 10


def _is_random(word: str) -> bool:
    """True of `x7Kq2mPz9TbW4nRd8LcV`, but not of a hash in hexadecimal, or of `Wav2Vec2ForPreTraining`."""
    is_mixed = all(re.search(kind, word) for kind in ("[a-z]", "[A-Z]", "[0-9]"))
    return is_mixed and len(set(word)) > 12 and len(word) < 2.7 * len(_PIECE.findall(word))


def _random_words(text: str) -> Iterator[tuple[int, int]]:
    """Services make their keys at random, so this finds one under any name."""
    return (
        word.span()
        for word in _LONG_WORD.finditer(text)
        if any(map(_is_random, re.findall("[A-Za-z0-9]{20,}", word[0])))
        and not _NAMES_A_LABEL.search(text, max(0, word.start() - 20), word.start())
    )


def _fits_its_name(name: str, value: str) -> bool:
    if len(value) <= _MAX_LABEL_LENGTH and _LABEL.fullmatch(value):
        return False
    if _NO_VALUE.match(value) and not (_SURE_NAME.search(name) and re.match(r"[!#%&+@^]\S{3}", value)):
        return False
    return bool(_SURE_NAME.search(name) or (_LIKELY_NAME.search(name) and not _PLAIN_VALUE.fullmatch(value)))


def _credentials(text: str, *, is_settings: bool) -> Iterator[tuple[int, int]]:
    """Where each begins, and how far it reaches at least."""
    yield from (found.span() for shape in _SHAPE for found in shape.finditer(text))
    yield from _random_words(text) if is_settings else ()
    for end in _NAME_END.finditer(text.lower()):
        start = _NAME_START.search(text, max(0, end.start() - 40), end.end())
        name, at = (start[0], start.start()) if start else ("", 0)
        if setting := (_OF_A_FLAG if name.startswith("--") else _OF_A_SETTING).match(text, end.end()):
            is_quoted, value = setting.groups()
            # A vocabulary has `"password": 20786`, and a prompt `I forgot my password: please help`.
            is_prose = (name + value).isalpha() and _WORD_BEFORE.search(text, max(0, at - 2), at)
            if not ((is_quoted and value.isdigit()) or is_prose) and _fits_its_name(name, value):
                yield setting.span(2)


def is_credential(name: str, value: object) -> bool:
    """The value may be a whole command line, or a list."""
    return _fits_its_name(name, str(value)) or any(_credentials(f"{name}: {value}", is_settings=True))


def holds_credential(path: Path, *, is_data: bool = False) -> bool:
    """In data, such as a log or a vocabulary, a word that looks random is no sign of one."""
    with open(path, "rb") as file:
        text = ""
        while chunk := file.read(_CHUNK_BYTES):
            is_settings = not (is_data or text or b"\0" in chunk) and len(chunk) <= MAX_SETTINGS_BYTES
            # Latin-1 gives each byte a character, so that a binary log is searched too.
            text = text[-_OVERLAP_BYTES:] + chunk.decode("latin-1")
            if any(_credentials(text, is_settings=is_settings)):
                return True
    return False


def why_private(path: Path, *, is_log: bool = False) -> str | None:
    """Why a loose file must stay where it is, if it must."""
    if path.name.startswith(".") and path.name != HYDRA:
        return "it is hidden"
    own, directory = readers_of(path), readers_of(path.parent)
    if directory.read_bits & ~own.read_bits & 0o044 or not (
        own.is_open_to_all or directory.named <= own.named
    ):
        return "it is more private than its directory"
    if path.is_dir():
        return None
    if names_credentials(path):
        return "its name says that it holds credentials"
    is_data = is_log or _OF_A_TOKENIZER.search(path.name) is not None
    return "it holds a credential" if holds_credential(path, is_data=is_data) else None


def names_credentials(path: Path) -> bool:
    return bool(_SURE_NAME.search(path.stem) or re.fullmatch(_MAYBE, path.stem))


def credentials_in(text: str) -> Iterator[tuple[int, int]]:
    """Where each begins and ends. A word that only looks random may be state that a resume needs."""
    for start, end in _credentials(text, is_settings=False):
        quoted = (each for quote, each in _REST.items() if text.endswith(quote, 0, start))
        rest = next(quoted, _UNQUOTED_REST).match(text, end)
        yield start, rest.end() if rest else end


def overwritten(value: str) -> str:
    """Of the same length. A number stays a number."""
    return re.sub(r"\S", "1" if value.isdigit() else "x", value, flags=re.ASCII)


def without_credentials(name: str, text: str) -> str:
    for start, end in [(0, len(text))] if is_stored_credential(name, text) else list(credentials_in(text)):
        text = text[:start] + overwritten(text[start:end]) + text[end:]
    return text


def is_stored_credential(name: str, value: str) -> bool:
    """For a table that is saved with the weights. A vocabulary may have `"password": "NOUN"`."""
    is_word = name.isalpha() and _PLAIN_VALUE.fullmatch(value)
    return (_fits_its_name(name, value) and not is_word) or is_one_of_keys(name, value)


def is_one_of_keys(name: str, value: str) -> bool:
    """For a string somewhere below a name such as `api_keys`, where only a key's form shows one."""
    return bool(
        _NAMES_KEYS.search(name) and re.fullmatch(r"(?=.*\d)[\w-]*?[A-Za-z0-9]{20}[\w-]*", value[:200])
    )
