"""Decides which families of names are series of checkpoints, and gives each save its companions."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from difflib import SequenceMatcher

from msgspec import Struct

from ckptd.discovery.entries import Entry, Kind, Place
from ckptd.discovery.names import Family, Numbered, sort_names
from ckptd.discovery.reader import Item, Reader
from ckptd.discovery.reading import UNKNOWN
from ckptd.discovery.words import TENSOR_SUFFIXES, Role, is_output, names_training_state, suffix_of
from ckptd.model.run import State

# A family is judged by this many of its members, so that a million feature files cost no more than eight.
SAMPLE = 8
# A directory whose first so many families hold no weights is data.
MAX_FAMILIES_WITHOUT_WEIGHTS = 200
# Shorter than this, a file cannot yet show its format.
_SHORTEST_HEADER = 16


class Save(Struct, gc=False):
    """One save, before it has a place in time and becomes a `Checkpoint`."""

    item: Item
    step: int
    counters: dict[str, int]
    state: State
    problem: str
    # By the key of their family.
    companions: dict[str, Item] | None = None


class Group(Struct):
    """A family of names, in all the places of a run."""

    family: Family
    members: list[tuple[Numbered, Entry]]
    saves: list[Save] = []

    @property
    def key(self) -> str:
        return self.family.key


class SeriesFinder:
    def __init__(self, reader: Reader, known: Collection[str]) -> None:
        """`known` names what earlier scans took for checkpoints."""
        self._reader, self._known = reader, known
        self.series: list[Group] = []
        self.unnumbered: list[Entry] = []
        # Entries with weights that a `pattern` would claim, by that pattern.
        self.near_misses: dict[str, Entry] = {}
        # Families with tensors that are not named as weights are.
        self.weightless: list[Group] = []
        # Families that are named like checkpoints, in no known format.
        self.unknown_format: list[Group] = []
        # Items that may yet turn out to be checkpoints.
        self.pending: list[Item] = []

    def add_places(self, places: Sequence[Place], patterns: Sequence[str], skipped: Collection[str]) -> None:
        groups: dict[tuple[str, bool], Group] = {}
        for place in places:
            entries = place.entries
            names = [name for name in entries if entries[name].name not in skipped] if skipped else entries
            sorting = sort_names(names, patterns)
            self.unnumbered += (entries[name] for name in sorting.unnumbered)
            for pattern, missed in sorting.near_misses.items():
                self._note_near_miss(pattern, entries[min(missed)])
            for family in sorting.families.values():
                key = place.scope + family.key
                for member in family.members:
                    entry = entries[member.name]
                    slot = (key, entry.kind is Kind.DIRECTORY)
                    if slot not in groups:
                        own = Family(key=key, members=[], role=family.role, claimed=family.claimed)
                        groups[slot] = Group(own, [])
                    groups[slot].members.append((member, entry))
        for (key, is_directory), group in groups.items():
            if is_directory and (key, False) in groups:
                group.family.key += "/"
        self._classify(groups.values())

    def add_series(self, group: Group) -> None:
        self._read_saves(group)
        if group.saves:
            self.series.append(group)

    def _note_near_miss(self, pattern: str, entry: Entry) -> None:
        if len(self.near_misses) < SAMPLE:
            item = self._reader.read(entry)
            if item and item.reading.inspection.has_weights:
                self.near_misses[pattern] = entry

    def _classify(self, groups: Iterable[Group]) -> None:
        unproven: list[tuple[Group, list[Item]]] = []
        companions: list[tuple[Group, bool]] = []
        without_weights = 0
        for group in sorted(groups, key=_likeliest_first):
            if without_weights >= MAX_FAMILIES_WITHOUT_WEIGHTS:
                break
            group.members.sort(key=lambda member: (member[0].step, member[1].name))
            sample = self._sample(group)
            found = [item.reading.inspection for item in sample]
            whole = [each for each in found if each.state is State.COMPLETE and each.format != UNKNOWN]
            if group.family.claimed or any(each.has_weights for each in found):
                self.add_series(group)
                continue
            without_weights += 1
            has_optimizer = any(each.has_optimizer for each in whole)
            if has_optimizer or (whole and names_training_state(group.key)):
                companions.append((group, has_optimizer))
            elif any(each.has_tensors and each.state is State.COMPLETE for each in found):
                self.weightless.append(group)
            elif not whole:
                unproven.append((group, [each for each in sample if _is_not_whole(each)]))
                is_named = group.family.says_progress and group.key.endswith(TENSOR_SUFFIXES)
                if is_named and found and not any(map(_is_not_whole, sample)):
                    self.unknown_format.append(group)
        self._add_unread(unproven)
        for group, has_optimizer in companions:
            self._add_companions(group, has_optimizer)

    def _sample(self, group: Group) -> list[Item]:
        entries = [entry for _, entry in group.members]
        if len(entries) > SAMPLE:
            known = next((entry for entry in entries if entry.name in self._known), entries[0])
            entries = [*entries[-2 :: -(len(entries) // (SAMPLE - 2))][: SAMPLE - 2], entries[-1], known]
            entries = list({entry.name: entry for entry in entries}.values())
        return [item for item in map(self._reader.read, entries) if item]

    def _add_unread(self, unproven: list[tuple[Group, list[Item]]]) -> None:
        """Add the likely families of which nothing can be read yet, so that the plan shows and keeps them."""
        is_alone = not self.series
        for group, items in unproven:
            self.pending += items
            if not items or names_training_state(group.key):
                continue
            was_known = any(entry.name in self._known for _, entry in group.members)
            is_likely = (
                group.key.endswith(TENSOR_SUFFIXES)
                or (group.family.role is Role.COUNT and not suffix_of(group.key))
                or any(item.reading.inspection.format != UNKNOWN for item in items)
            )
            is_unknown = any(item.reading.inspection.state is State.UNREADABLE for item in items)
            if was_known or (is_likely and (is_alone or is_unknown)):
                self.add_series(group)

    def _read_saves(self, group: Group) -> None:
        found = [(member, item) for member, entry in group.members if (item := self._reader.read(entry))]
        is_unknown_format = group.family.claimed and not any(
            item.reading.inspection.format != UNKNOWN for _, item in found
        )
        for member, item in found:
            inspection = item.reading.inspection
            state, problem = inspection.state, inspection.problem
            if state is State.COMPLETE and not inspection.has_weights and not is_unknown_format:
                if item.entry.kind is Kind.DIRECTORY:
                    if all(is_output(file.path) for file in item.files):
                        continue
                    if not (group.family.claimed and inspection.has_tensors):
                        state, problem = State.INCOMPLETE, "it holds no weights"
                elif inspection.format == UNKNOWN:
                    is_short = item.files[0].size < _SHORTEST_HEADER
                    state = State.INCOMPLETE if is_short else State.UNREADABLE
                    problem = "it is cut short" if is_short else "it is in no format that ckptd knows"
                elif not group.family.claimed:
                    continue
            group.saves.append(Save(item, member.step, member.counters, state, problem))

    def _add_companions(self, group: Group, has_optimizer: bool) -> None:
        steps = {member.step for member, _ in group.members}
        settings = _settings(group.key)
        fitting = [
            series
            for series in self.series
            if all(settings.get(word, number) == number for word, number in _settings(series.key).items())
            and any(save.step in steps for save in series.saves)
            # State that is saved on a schedule of its own meets a checkpoint's number only by chance.
            and (has_optimizer or _keeps_pace(steps, series))
        ]
        if not fitting:
            return
        series = max(fitting, key=lambda each: SequenceMatcher(None, each.key, group.key).ratio())
        saves = {(save.item.entry.name.rpartition("/")[0], save.step): save for save in series.saves}
        for member, entry in group.members:
            save = saves.get((entry.name.rpartition("/")[0], member.step))
            item = self._reader.read(entry) if save else None
            if save is None or item is None or item.reading.inspection.has_weights:
                continue
            save.companions = {**(save.companions or {}), group.key: item}
            inspection = item.reading.inspection
            if save.state is State.COMPLETE and inspection.state is not State.COMPLETE:
                save.state, save.problem = inspection.state, f"{entry.name}: {inspection.problem}"


def _likeliest_first(group: Group) -> tuple[bool, bool, str]:
    return not group.family.claimed, not group.family.says_progress, group.key


def _is_not_whole(item: Item) -> bool:
    return item.reading.inspection.state is not State.COMPLETE


def _settings(key: str) -> dict[str, str]:
    """The fixed numbers in a key, each under the word before it: {"seed": "1"}."""
    return dict(re.findall(r"([A-Za-z]*)[-_=]?(\d+(?:\.\d+)?)", key))


def _keeps_pace(steps: set[int], series: Group) -> bool:
    own = Counter(save.step for save in series.saves)
    first, last = min(own), max(own)
    return all(step in steps for step in own if step != last) and all(
        step in own for step in steps if first <= step <= last
    )
