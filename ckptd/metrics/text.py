"""Free text with no config, such as `Iteration: 200 loss: 0.123456 1.500sec`.

A line with scores and no counter takes its counters and its phase from the lines above it.
"""

import re

from ckptd.metrics import espnet
from ckptd.metrics.names import GROUP, PHASE, names_a_score, phase_of, role_of, split_phase
from ckptd.metrics.reader import Head, LineReader
from ckptd.metrics.row import NUMBER, LogRow, phased, row_of

_COUNTER = re.compile(
    r"\b(epoch|global[_ ](?:step|iter)|step|iteration|iter(?:_num)?|(?:[a-z]{1,10}_)?num_updates)\b"
    r"(?:\([a-z]{1,10}\))?['\"]?[\s:=#\[\"']{0,12}(\d{1,3}(?:,\d{3}){1,4}|\d{1,15}(?:\.\d+)?)"
    r"(?!\w|,\d{3}|\.\d)( {0,2}/ {0,9}\d{1,15})?",
    re.I,
)
_AFTER = re.compile(r"\bafter (\d{1,15}) (epoch|step|iteration)s?\b", re.I)
_PHASE = rf"(?<![/.@-])({PHASE})\b(?![/@-]|\.\w)"
_PART = re.compile(
    rf"\b(?:{_PHASE}|(?<![/.@-])([A-Za-z][\w/.@-]{{0,60}}+(?:\([A-Z]\))?)(?: (?:value|is|was|of))?['\"]?"
    rf"(?:\s{{0,8}}[:=]\s{{0,8}}| {{1,8}})(?:tensor\(|['\"])?"
    rf"([-+]?\d{{1,9}}(?:,\d{{1,20}}){{1,4}}(?:\.\d+)?|{NUMBER})"
    r"(?![\w/:]|[.,]\d))",
    re.I,
)
# A phase that is given in one of these ways holds for the scores before it too.
_LATE_PHASE = re.compile(
    rf"(?:[(\[]|\bon (?:the )?|\b(?:split|phase|mode|stage)['\"]? ?[:=] ?['\"]?)"
    rf"{_PHASE}(?: set| data)?[^\w]{{0,4}}$",
    re.I,
)
_HEADING = re.compile(rf"\b{_PHASE}", re.I)
_BATCH = re.compile(r"(?:\[|^|\bbatch[ :]{0,3}) {0,9}(\d{1,12}) ?/ {0,9}(\d{1,12})\b", re.I)
_FILE = re.compile(
    r"(?<![\w=./-])(?=[\w=./-]{0,300}\d)[\w=./-]{0,300}?"
    r"(?:\.(?:pth?|ckpt|safetensors)(?:\.tar)?|(?:checkpoint|ckpt)[-_]\d+)(?![\w=-]|\.\w)"
)
# What follows these words is about another step than the line's own, or is a setting.
_ASIDE = re.compile(r"\b(?:best|improved?|previous|(resum\w+|load(?:ed|ing)|restor\w+|namespace))\b", re.I)
# After these words the model may be another than the one that the last counter stood for.
_END = re.compile(
    r"\bfinal\b|\bearly stop|\btraining (?:is |has )?(?:finished|complete|done|ended)|\bfinished training",
    re.I,
)
_COLOUR = re.compile(r"\x1b\[[\d;?]{0,20}[A-Za-z]|\x08+")
_BAR = re.compile(r"%\|[^\]]*+\]?")
_TAG = re.compile(rf"\b(?:(?:{GROUP})[ :=#]{{1,2}}\d{{1,9}}\b(?!\.\d)|[a-z]{{1,20}}+\d{{0,2}}\b)")
_DATE_WORD = re.compile(r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun|am|pm")
_RANK = re.compile(r"\b(?:rank|gpu|batch)[ :=_]{0,2}\d")
_MAX_LINE = 20_000


class FreeText(LineReader):
    rounded = is_prose = True

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        if head.suffix == ".json" and len(head.lines) > 1:
            self.problem = f"it starts with {head.lines[0][:30]!r}, which is not JSON"
        elif head.suffix in (".csv", ".tsv") and len(head.lines) > 1:
            self.problem = "no header in UTF-8 names its columns; add one, or a regex in [[watch.metrics]]"
        # What the lines above have said: counters, a checkpoint's name, a phase, and its heading.
        self._counters: dict[str, str] = {}
        self._label = self._phase = self._heading = self._total = ""
        # By metric, the counters that were known when it first came without one. See `_carried`.
        self._known: dict[str, frozenset[str]] = {}

    def parse(self, line: str) -> LogRow | None:
        if espnet.MARK in line:
            return espnet.epoch_results(line)
        line = _COLOUR.sub("", line[:_MAX_LINE])
        if "%|" in line:
            # A progress bar shows the last scores that it was given, which are those of the epoch before.
            *bars, line = _BAR.split(line)
            self._advance({name: value for name, value in _counters_in(bars[-1]).items() if name == "epoch"})
        aside = _ASIDE.search(line)
        own = line[: aside.start()] if aside else line
        row = self._row(own, is_whole_line=not aside)
        if (aside and aside[1]) or _END.search(line):
            self._counters, self._phase = {}, ""
            self._label = _file_in(line) if aside and aside[1] else ""
            return row if row and not row.is_carried else None
        return row

    def _row(self, line: str, *, is_whole_line: bool) -> LogRow | None:
        counters, label = _counters_in(line), _file_in(line)
        phase = headings[-1].lower() if (headings := _HEADING.findall(line)) else ""
        is_held_out = phase_of(phase or self._phase) in ("val", "test")
        batch = _BATCH.search(_COUNTER.sub("", line))
        if self._counts_batches(line, is_held_out=phase_of(phase) in ("val", "test")):
            batch = _BATCH.search(
                _COUNTER.sub(lambda found: f"[{found[2]}{found[3]}" if found[3] else "", line)
            )
            counters = {name: value for name, value in counters.items() if name == "epoch"}
        same_place = counters.items() <= self._counters.items()
        heading = self._heading if same_place and not phase else ""
        cells, first = _scores_in(line, self._phase if not counters and not phase else "")
        if is_whole_line or cells:
            self._advance(counters)
            if phase:
                self._phase, self._heading = phase, "" if cells else line
            if label and not counters and not cells and is_held_out and "sav" not in line.lower():
                self._counters, self._label = {}, label
        is_unfinished = batch is not None and int(batch[1]) < int(batch[2])
        if batch and batch[1] in counters.values():
            is_unfinished = False
        if not cells or (is_unfinished and (not counters or (is_held_out and counters.keys() == {"epoch"}))):
            return None
        if not counters and (after := _AFTER.search(line)):
            counters = {after[2].lower(): after[1]}
        is_carried = not counters and not label
        if is_carried:
            counters, label = self._carried(cells, line), self._label
        row = row_of([*counters.items(), *cells.items()], self._step_column) if counters or label else None
        if row:
            lower = f"{heading} {_COUNTER.sub('', line[:first])}".lower()
            row.label, row.is_carried, row.is_phased = (
                label,
                is_carried,
                bool(phase or (is_carried and self._phase)),
            )
            row.tags, row.is_part = _tags_in(lower), bool(_RANK.search(lower))
        return row

    def _counts_batches(self, line: str, *, is_held_out: bool) -> bool:
        """In an evaluation's line, `step 5/50` counts its own batches if training counts to another total."""
        totals = [
            total.strip("/ ")
            for name, _, total in _COUNTER.findall(line)
            if total and name.lower() != "epoch"
        ]
        if totals and not is_held_out:
            self._total = totals[0]
        return bool(totals and self._total) and totals[0] != self._total

    def _advance(self, counters: dict[str, str]) -> None:
        if not counters or any("." in value for value in counters.values()):
            return
        if not counters.items() <= self._counters.items():
            self._phase = self._heading = self._label = ""
        is_new_epoch = counters.get("epoch", self._counters.get("epoch")) != self._counters.get("epoch")
        self._counters = counters if is_new_epoch else self._counters | counters

    def _carried(self, cells: dict[str, str | None], line: str) -> dict[str, str]:
        """The counters above a line that has none.

        A log may print a counter after the scores that it belongs to. The first such scores then have no
        counter above them, so a counter that was missing at that time is never carried to that metric.
        """
        known = frozenset(self._counters)
        for name in cells:
            known &= self._known.setdefault(name, frozenset(self._counters))
            # A name such as `val_loss`, printed in full, cannot be taken for the training's `loss`.
            if name not in line if split_phase(name)[0] else self._counters:
                self.uncounted.add(name)
        return {name: value for name, value in self._counters.items() if name in known}


def _counters_in(line: str) -> dict[str, str]:
    return {name.lower(): value.replace(",", "") for name, value, _ in reversed(_COUNTER.findall(line))}


def _file_in(line: str) -> str:
    hint = ".pt" in line or "ckpt" in line or "checkpoint" in line or ".safetensors" in line
    found = _FILE.findall(line) if hint else []
    return found[0] if len(found) == 1 else ""


def _scores_in(line: str, phase: str) -> tuple[dict[str, str | None], int]:
    """The text of each score by its name, which is None if it comes twice, and where the first one starts."""
    parts = list(_PART.finditer(line))
    scores = [part for part in parts if part[2] and names_a_score(part[2]) and role_of(part[2])[0] == "score"]
    if not scores:
        return {}, 0
    if any(split_phase(part[2])[0] for part in scores):
        phase = ""
    elif sum(bool(part[1]) for part in parts) == 1 and (late := _LATE_PHASE.search(line[-60:])):
        phase = late[1].lower()
    cells: dict[str, str | None] = {}
    starts = {part.start() for part in scores}
    for part in parts:
        if part[1]:
            phase = part[1].lower()
        elif part.start() in starts:
            name = phased(phase, part[2].lower()) if phase and not split_phase(part[2])[0] else part[2]
            cells[name] = None if name in cells else part[3]
    return cells, scores[0].start()


def _tags_in(text: str) -> frozenset[str]:
    words = (re.sub(r"[ :=#]", "", word) for word in _TAG.findall(text))
    return frozenset(word for word in words if not _DATE_WORD.fullmatch(word))
