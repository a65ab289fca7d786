"""Says of each entry of a run why it is or is not a checkpoint."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence

from ckptd.discovery.layout import Exclusions, is_inside_a_save, is_searched, numbered_directory
from ckptd.discovery.series.assembly import Group, SeriesFinder
from ckptd.discovery.series.entries import Kind, Place
from ckptd.discovery.series.structure import UNKNOWN
from ckptd.model.explanation import EntryVerdict
from ckptd.model.layout import AVERAGED, LOCAL_CONFIG, STATE, is_home_name
from ckptd.model.run import Run, State
from ckptd.model.vocabulary import is_alias, is_average, is_leftover, may_hold_tensors


class Verdicts:
    """`no_series` says, by a family's key, why its files of weights were not taken for one training's."""

    def __init__(
        self,
        run: Run,
        found: SeriesFinder,
        exclusions: Exclusions,
        no_series: Mapping[str, str],
        own_averages: Collection[str],
    ) -> None:
        self._run, self._exclusions = run, exclusions
        self._loose = {each.name for each in run.loose}
        self._checkpoints = {each.name for each in run.checkpoints}
        # The reasons that the scan has found, by path. Later ones are more exact, and replace earlier ones.
        self._why: dict[str, str] = {}
        for group in found.left_over:
            self._note(group, _why_left_over(group, found))
        for group in found.series:
            self._note(
                group, no_series.get(group.key) or f"unlike others named {group.key}, it has no weights"
            )
        self._why |= dict.fromkeys(own_averages, "an average that ckptd wrote")
        self._why |= {os.path.relpath(path, run.path): "a log" for path in run.log_files}
        saves = {save.item.entry.name: (group, save) for group in found.series for save in group.saves}
        for checkpoint in run.checkpoints:
            group, save = saves[checkpoint.name]
            self._why |= dict.fromkeys(checkpoint.members, f"part of {checkpoint.name}, and goes with it")
            self._why[checkpoint.name] = (
                f"{_contents(save.item.reading.inspection.format, group)}; {_place_in_series(group)}"
                if checkpoint.state is State.COMPLETE
                else f"named like {group.key}, but it does not count yet: "
                f"{checkpoint.problem or 'it is still being written'}"
            )

    def _note(self, group: Group, why: str) -> None:
        for _, entry in group.members:
            self._why |= dict.fromkeys((entry.name, *entry.members), why)

    def of(self, places: Sequence[Place]) -> tuple[EntryVerdict, ...]:
        reasons = {path: why for place in places for path, why in self._reasons(place)}
        reasons |= {name: self._why[name] for name in self._checkpoints}
        return tuple(
            EntryVerdict(path=path, is_checkpoint=path in self._checkpoints, why=self._why.get(path, why))
            for path, why in reasons.items()
        )

    def _reasons(self, place: Place) -> Iterator[tuple[str, str]]:
        """For the entries that never came to be read as members of a family."""
        listing, prefix = place.listing, place.prefix
        is_part = is_inside_a_save(listing.files)
        for name in listing.files:
            yield prefix + name, self._about_file(prefix, name, place, is_part)
        for name in listing.directories:
            yield prefix + name, self._about_directory(prefix, name)
        for name in listing.links:
            yield prefix + name, "a symlink; ckptd follows none, and keeps the checkpoints that they point to"
        for name in listing.special:
            yield prefix + name, "not a regular file"

    def _about_file(self, prefix: str, name: str, place: Place, is_part: bool) -> str:
        if name == LOCAL_CONFIG:
            return "ckptd's settings"
        if self._exclusions.excludes(prefix + name):
            return "exclude matches it"
        if is_leftover(name):
            return "its name marks it as hidden, temporary or a backup"
        if not may_hold_tensors(name):
            return "files of its type hold no weights"
        if is_part:
            return "it lies beside a rank's files, so this directory is one save"
        if is_average(name):
            return "its name marks it as an average"
        if is_alias(name):
            return "its name marks it as a copy of the best or the last save"
        if name in place.entries and place.entries[name].kind is Kind.FILE and prefix + name in self._loose:
            return "it holds weights, but no number in its name counts progress"
        return "no number in its name counts progress"

    def _about_directory(self, prefix: str, name: str) -> str:
        if name in (STATE, AVERAGED) or is_home_name(name):
            return "ckptd's own"
        if self._exclusions.excludes(f"{prefix}{name}/"):
            return "exclude matches it"
        if not is_searched(name):
            return "hidden directories and installed packages are not searched"
        if not self._exclusions.enters(prefix + name):
            return "a temporary save" if is_leftover(name) else "averages are written there"
        family = numbered_directory(name, ())
        if family and family.says_progress:
            return "its name or its entries show an experiment, not one save; it is searched for runs"
        return "no number in its name counts progress; it is searched for runs"


def _why_left_over(group: Group, found: SeriesFinder) -> str:
    if any(group is each for each in found.weightless):
        return f"{group.key} holds tensors, but none named as a model's weights are"
    if any(group is each for each in found.unknown_format):
        return f"{group.key} is in no format that ckptd knows"
    return f"no model's weights were found in {group.key}, and it goes with no save"


def _contents(format_name: str, group: Group) -> str:
    return (
        "its format is not known" if format_name == UNKNOWN and group.family.claimed else "it holds weights"
    )


def _place_in_series(group: Group) -> str:
    if group.family.claimed:
        return f"the config claims {group.key}"
    if "{step}" not in group.key:
        return f"the step that it stores orders {group.key}"
    if group.family.says_progress:
        return f"a word in {group.key} says that its number counts progress"
    return f"the files {group.key} fit together as one training's saves"
