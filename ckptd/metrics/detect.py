"""Chooses a log's reader from its first bytes, since its name says little."""

import re
from pathlib import PurePath

from ckptd.config.sources import MetricSource
from ckptd.metrics import npy, returnn
from ckptd.metrics.json_document import JsonDocument
from ckptd.metrics.json_lines import JsonLines
from ckptd.metrics.named import NAMED_LINE, UNNAMED, NamedLines
from ckptd.metrics.numbers import Numbers, bare_number
from ckptd.metrics.pattern import Pattern
from ckptd.metrics.reader import Reader, decoded
from ckptd.metrics.table import find_table
from ckptd.metrics.tensorboard import Events
from ckptd.metrics.text import Text

HEAD_BYTES = 64 << 10
EVENT_FILE = "tfevents"
_ARRAY = re.compile(r"\[\s*+(?:\{|\]|(?:[-+.\deE]++|NaN)\s*+,)")
_OBJECT_LINE = re.compile(r'\s*+\{\s*+".*\},?\s*+')
_SAMPLE_LINES = 20


def reader_for(path: PurePath, head: bytes, source: MetricSource | None) -> Reader:
    step, name = (source.step, source.name) if source else (None, None)
    if source and source.regex:
        return Pattern(source.regex, step)
    if EVENT_FILE in path.name:
        return Events()
    if head.startswith(npy.MAGIC):
        return npy.Npy(name or path.stem)
    text = decoded(head).lstrip()
    lines = [line for line in re.split(r"[\r\n]+", decoded(head)) if line.strip()]
    sample = lines[:_SAMPLE_LINES]
    if text.startswith("{") and returnn.MARK in text:
        return returnn.ReturnnScores()
    if _ARRAY.match(text) or _is_one_object(text, lines):
        return JsonDocument(name or path.stem, step)
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson") or any(map(_OBJECT_LINE.fullmatch, sample[:3])):
        return JsonLines(step)
    expected = suffix in (".csv", ".tsv")
    if table := find_table(lines, step, expected=expected):
        return table
    if sample and 2 * sum(bool(NAMED_LINE.fullmatch(line)) for line in sample) >= len(sample):
        return NamedLines(name or UNNAMED)
    if numbers := _numbers(sample, name, path):
        return numbers
    reader = Text(step)
    if b"\0" in head[:4]:
        reader.problem = "it is not UTF-8 text; save it as UTF-8"
    elif suffix == ".json" and len(lines) > 1:
        reader.problem = f"it starts with {lines[0][:30]!r}, which is not JSON"
    elif expected and len(lines) > 1:
        reader.problem = "no header names its columns; add one, or give a regex in [[watch.metrics]]"
    return reader


def _is_one_object(text: str, lines: list[str]) -> bool:
    """An object over several lines, or a single line that holds the whole history."""
    if not re.match(r'\{\s*+"', text):
        return False
    if len(lines) == 1:
        return bool(re.search(r'":\s*\[|^\{\s*"[^"]*\d[^"]*":\s*\{', text[:4096]))
    return not any(map(_OBJECT_LINE.fullmatch, lines[:2]))


def _numbers(sample: list[str], name: str | None, path: PurePath) -> Numbers | None:
    titles = next((index for index, line in enumerate(sample) if bare_number(line) is not None), None)
    if titles is None or titles > 3 or any(bare_number(line) is None for line in sample[titles:-1]):
        return None
    # In a CSV file, `1,5` is two columns.
    if path.suffix.lower() == ".csv" and "," in sample[titles] and '"' not in sample[titles]:
        return None
    title = sample[titles - 1].strip('# "') if titles else ""
    return Numbers(name or (title if re.fullmatch(r"[\w/.@-]+", title) else path.stem))
