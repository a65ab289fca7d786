"""Chooses one source for each metric of a series, and gives each checkpoint its scores."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ckptd.discovery.scores.alignment import agree, align
from ckptd.discovery.scores.log import TrackKey
from ckptd.discovery.scores.matching import Match, match_labels, match_track
from ckptd.discovery.scores.own import is_listed
from ckptd.discovery.scores.saves import Saves
from ckptd.discovery.scores.segment import same
from ckptd.discovery.scores.source import CONFIGURED, ScoreSource
from ckptd.metrics.tensorboard import EVENT_FILE
from ckptd.model.scores import Alignment, StoredScores, packed
from ckptd.model.text import listed


class Choice:
    """The lists are by a checkpoint's index among the saves. `wanted` holds names in lower case."""

    def __init__(
        self,
        saves: Saves,
        sources: Sequence[ScoreSource],
        configured: Collection[str],
        wanted: Collection[str],
    ) -> None:
        self._saves, self._wanted = saves, wanted
        self.warnings: list[str] = []
        self.alignments = dict(saves.remembered)
        self._logged = [dict(save.stored) for save in saves.all]
        self._stale = [dict(save.stale) for save in saves.all]
        self._provisional = {index for index, save in enumerate(saves.all) if save.provisional}
        self.skipped: list[tuple[str, ...]] = [()] * len(saves.all)
        # Metrics, in lower case, for which the checkpoints' own fields and names are not consulted.
        self._claimed: set[str] = set()
        self._unaligned: dict[str, ScoreSource] = {}
        for name, alignment in saves.remembered.items():
            is_unconfigured = alignment.log.startswith(CONFIGURED) and alignment.log not in configured
            if is_unconfigured or not is_listed(name, wanted):
                self._forget(name)
        chosen = {name: self._choose(name, each) for name, each in self._matches(sources).items()}
        matches = {name: match for name, match in chosen.items() if match}
        for name, match in matches.items():
            self._take(name, match, matches)
        self._claimed |= {name.casefold() for name in self.alignments}
        self.metrics = self._with_own_scores()
        self._warn_unaligned()

    def stored(self) -> list[StoredScores | None]:
        metrics: dict[Alignment, list[str]] = {}
        for name, alignment in sorted(self.alignments.items()):
            metrics.setdefault(replace(alignment, metrics=()), []).append(name)
        alignments = tuple(replace(each, metrics=tuple(names)) for each, names in metrics.items())
        return [
            StoredScores(
                values=packed(values),
                provisional=index in self._provisional,
                stale=packed(stale),
                stale_fingerprint=save.stale_fingerprint if stale else "",
                alignments=alignments,
            )
            if alignments or values or stale
            else None
            for index, (save, values, stale) in enumerate(
                zip(self._saves.all, self._logged, self._stale, strict=True)
            )
        ]

    def _matches(self, sources: Sequence[ScoreSource]) -> dict[str, list[Match]]:
        matches: dict[str, list[Match]] = {}
        has_own = any(save.clues.own_scores for save in self._saves.all)
        for source in sources:
            # Each checkpoint has a copy that is its own, while the run's may be from an earlier training.
            if has_own and not source.settings and source.title.endswith("trainer_state.json"):
                continue
            alignments = align(self._saves, source)
            for key, parts in source.tracks.items():
                for name in self._names(source, key, sources):
                    if key in alignments:
                        match = match_track(self._saves, source, parts, alignments[key], name)
                        matches.setdefault(name, []).append(match)
                    elif name.casefold() not in self._unaligned or source.settings or source.held_out:
                        self._unaligned[name.casefold()] = source
            for name, match in match_labels(self._saves, source).items() if source.labelled else ():
                if is_listed(name, self._wanted):
                    matches.setdefault(name, []).append(match)
        return {name: each for name, each in matches.items() if not self._is_meant_for_another(name, each)}

    def _is_meant_for_another(self, name: str, matches: list[Match]) -> bool:
        """A source that cannot be aligned is not replaced by a lesser one that has the same metric."""
        meant = self._unaligned.get(name.casefold())
        if meant is None or any(each.source.settings or each.source is meant for each in matches):
            return False
        return bool(meant.settings) or (meant.held_out and not any(each.source.held_out for each in matches))

    def _names(self, source: ScoreSource, key: TrackKey, sources: Sequence[ScoreSource]) -> list[str]:
        """A metric also goes by `eval/loss` where its name is in several event files, or if asked for so."""
        name, counters = key
        if source.mixed_units and counters == ("epoch",):
            # These are Keras's tags. They get the names that its CSV file and its callbacks use.
            return [f"val_{name}" if source.held_out else name]
        qualified, joined = f"{source.qualifier}/{name}", name.replace(" ", "_")
        names = [joined if joined.casefold() in self._wanted else name]
        shared = source.mixed_units and any(
            other is not source and other.mixed_units and key in other.tracks for other in sources
        )
        if shared or qualified.casefold() in self._wanted:
            names.append(qualified)
        if source.held_out and f"val_{name}".casefold() in self._wanted:
            names.append(f"val_{name}")
        return [each for each in names if is_listed(each, self._wanted)]

    def _choose(self, name: str, matches: list[Match]) -> Match | None:
        known = self.alignments.get(name)
        if configured := [each for each in matches if each.source.settings]:
            first = configured[0].source
            chosen = max((each for each in configured if each.source is first), key=lambda e: len(e.values))
            if known and known.log != first.name:
                self._forget(name)
            return chosen
        if known and known.log.startswith(CONFIGURED):
            return None
        if any(each.source.held_out for each in matches):
            matches = [each for each in matches if each.source.held_out or not each.source.mixed_units]

        def merit(match: Match) -> tuple[int, bool]:
            # One log may be flushed a little later than another.
            lead = (known is not None and known.log == match.source.name) + (not match.source.rounded)
            return len(match.values) + lead if match.values else 0, not match.source.rounded

        chosen = max(matches, key=merit)
        for other in matches:
            if other.source is not chosen.source and (index := chosen.disagreement(other.values)) is not None:
                self._refuse(name, f"{chosen.source.title} and {other.source.title}", index)
                return None
        if known and known.log != chosen.source.name:
            stored = {index: each[name] for index, each in enumerate(self._logged) if name in each}
            if chosen.source.held_out and known.log.endswith(EVENT_FILE):
                self._forget(name)
            elif (index := chosen.disagreement(stored)) is not None:
                self._refuse(name, f"{chosen.source.title} and the log that was read before", index)
                return None
        return chosen

    def _refuse(self, name: str, logs: str, index: int) -> None:
        self._claimed.add(name.casefold())
        self._warn(
            name,
            f"{logs} disagree on {name} of {self._saves.all[index].checkpoint.name}, so neither is used: "
            "name the right file in [[watch.metrics]]",
        )

    def _forget(self, name: str) -> None:
        del self.alignments[name]
        for values in self._logged:
            values.pop(name, None)

    def _take(self, name: str, match: Match, matches: dict[str, Match]) -> None:
        self.alignments[name] = replace(match.alignment, log=match.source.name)
        for index in match.stale:
            self._stale[index][name] = match.values[index]
        self._provisional |= match.ahead
        for index, value in match.values.items():
            logged, stale = self._logged[index], self._stale[index]
            if name in stale:
                if same(stale[name], value) and not self._is_new_row(index, match, matches):
                    continue
                del stale[name]
            if name not in logged or index in match.revised:
                logged[name] = value
        for index in match.skipped:
            if name not in self._logged[index]:
                self.skipped[index] += (name,)
        if names := [
            self._saves.all[i].checkpoint.name for i in sorted(match.unsure) if name not in self._logged[i]
        ]:
            self._warn(
                name,
                f"{name} in {match.source.title} may be from the other side of a restart for "
                f"{listed(names, 3)}: unscored until the log has a row that is surely its own",
            )

    def _is_new_row(self, index: int, match: Match, matches: dict[str, Match]) -> bool:
        """A score equal to the overwritten checkpoint's, in a row that is nevertheless a new one."""
        stale = self._saves.all[index].stale
        return index in match.repeated or any(
            other.source is match.source
            and index in other.values
            and name in stale
            and not same(stale[name], other.values[index])
            for name, other in matches.items()
        )

    def _with_own_scores(self) -> list[dict[str, float]]:
        saves = self._saves.all
        claimed = self._claimed | {name for name, source in self._unaligned.items() if source.settings}
        metrics = [dict(values) for values in self._logged]
        for found, save in zip(metrics, saves, strict=True):
            # A log that is written for the eye rounds what the trainer's own record has in full.
            for name, exact in (save.clues.own_scores or {}).items():
                if name in found and found[name] == round(found[name], 4) and agree(found[name], exact):
                    found[name] = exact
        for tables in ([save.own for save in saves], [save.clues.name_scores for save in saves]):
            names = {name for table in tables for name in table}
            names = {
                name for name in names if name.casefold() not in claimed and is_listed(name, self._wanted)
            }
            claimed |= {name.casefold() for name in names}
            for found, table in zip(metrics, tables, strict=True) if names else ():
                found.update((name, value) for name, value in table.items() if name in names)
        return metrics

    def _warn_unaligned(self) -> None:
        for name, source in self._unaligned.items():
            if name in self._wanted and not any(
                name == each.casefold() for one in self.metrics for each in one
            ):
                first = self._saves.all[0].checkpoint.name
                self._warn(
                    name,
                    f"cannot tell which row of {source.title} holds {name} of {first}: in "
                    f'[[watch.metrics]], set file = "{source.title}", step (the column) and offset '
                    "(a checkpoint's number minus its row's)",
                )

    def _warn(self, name: str, text: str) -> None:
        if name.casefold() in self._wanted:
            self.warnings.append(text)
