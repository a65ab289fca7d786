"""Chooses one source for each metric of a series, and gives each checkpoint its scores."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ckptd.logs.trackers.tensorboard import EVENT_FILE
from ckptd.model.metric import Metric
from ckptd.model.scores import REVISION, Alignment, StoredScores, packed
from ckptd.model.text import listed
from ckptd.scores import advice
from ckptd.scores.direction import why_backwards
from ckptd.scores.gathering import Gathering
from ckptd.scores.log import LABEL
from ckptd.scores.logged_best import logged_bests
from ckptd.scores.matching import Match
from ckptd.scores.offsets import agree
from ckptd.scores.outdated import disproved
from ckptd.scores.own import is_listed
from ckptd.scores.saves import Saves
from ckptd.scores.segment import same
from ckptd.scores.source import CONFIGURED


class Choice:
    """The lists are by a checkpoint's index among the saves."""

    def __init__(
        self, saves: Saves, gathered: Gathering, configured: Collection[str], wanted: Sequence[Metric]
    ) -> None:
        self._saves, self._wanted = saves, {metric.name.casefold() for metric in wanted}
        self.warnings: list[str] = []
        self.alignments = dict(saves.remembered)
        self._logged = [dict(save.stored) for save in saves.all]
        self._stale = [dict(save.stale) for save in saves.all]
        self._provisional = {index for index, save in enumerate(saves.all) if save.provisional}
        self.skipped: list[tuple[str, ...]] = [()] * len(saves.all)
        # Why a checkpoint has to stay: a wanted score is in the log, but could not be read for certain.
        self.needed: list[tuple[str, ...]] = [()] * len(saves.all)
        # Metrics, in lower case, for which the checkpoints' own fields and names are not consulted.
        self._claimed: set[str] = set()
        self._doubts = gathered.doubts
        self._forget_what_no_longer_holds(gathered, configured)
        chosen = {name: self._choose(name, each) for name, each in gathered.matches.items() if each}
        self._matched = {name.casefold() for name in chosen}
        taken = self._taken = {name: match for name, match in chosen.items() if match}
        for name, match in taken.items():
            self._take(name, match, taken)
        self._claimed |= {name.casefold() for name in self.alignments}
        self.is_matched = any(self._counts_the_saves(name, taken.get(name)) for name in self.alignments)
        self.metrics = self._with_own_scores()
        self.logged_best = logged_bests(saves, taken, wanted)
        # A direction that the user set against the name is beyond doubt, and goes before the usual one.
        by_name = {
            each.name.casefold(): each
            for each in sorted(wanted, key=lambda each: not each.has_usual_direction)
        }
        for metric in by_name.values():
            self._check(metric)

    def origins(self, index: int) -> dict[str, str]:
        """Where each wanted score of a checkpoint is from, in words."""
        save, found = self._saves.all[index], {}
        for name, value in self.metrics[index].items() if self._wanted else ():
            if name.casefold() not in self._wanted:
                continue
            if name not in self._logged[index]:
                is_in_file = name in save.clues.file_scores
                found[name] = (
                    "its name"
                    if name not in save.own
                    else "its file of scores"
                    if is_in_file
                    else "its own fields"
                )
            elif (
                (match := self._taken.get(name))
                and index in match.values
                and agree(match.values[index], value)
            ):
                found[name] = match.origin(index)
            else:
                log = self.alignments[name].log if name in self.alignments else "a log"
                found[name] = (
                    f"stored from {'a configured log' if log.startswith(CONFIGURED) else log.lstrip('/')}"
                )
        return found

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

    def _forget_what_no_longer_holds(self, gathered: Gathering, configured: Collection[str]) -> None:
        for name, known in self._saves.remembered.items():
            is_unconfigured = known.log.startswith(CONFIGURED) and known.log not in configured
            if (
                is_unconfigured
                or not is_listed(name, self._wanted)
                or (name.casefold(), known.log) in gathered.ambiguous
            ):
                self._forget(name)
            elif its_sources := [each for each in gathered.sources if each.name == known.log]:
                its_matches = [
                    each for each in gathered.matches.get(name, ()) if each.source.name == known.log
                ]
                indexes = disproved(self._saves, name, known, its_sources, its_matches)
                if indexes is None:
                    self._forget(name)
                for index in indexes or ():
                    self._logged[index].pop(name, None)

    def _choose(self, name: str, matches: list[Match]) -> Match | None:
        known = self.alignments.get(name)
        if configured := [each for each in matches if each.source.settings]:
            matches = [each for each in configured if each.source.name == configured[0].source.name]
            if known and known.log != matches[0].source.name:
                self._forget(name)
                known = None
        elif known and known.log.startswith(CONFIGURED):
            return None
        if any(each.source.held_out for each in matches):
            matches = [each for each in matches if each.source.held_out or not each.source.mixed_units]
        # A row that sums up an epoch is its score, and the row of the epoch's last batch is not.
        summaries = {each.source for each in matches if each.counters == ("epoch",) and each.values}
        matches = [
            each
            for each in matches
            if each.source not in summaries
            or each.alignment.counter != "epoch"
            or each.counters == ("epoch",)
        ]

        def merit(match: Match) -> tuple[int, bool]:
            # One log may be flushed a little later than another.
            lead = (known is not None and known.log == match.source.name) + (not match.source.rounded)
            count = len(match.values) + len(match.unclear)
            return count + lead if count else 0, not match.source.rounded

        chosen = max(matches, key=merit)
        for other in matches:
            if other is not chosen and (index := chosen.disagreement(other.values)) is not None:
                self._refuse(name, chosen, other, index)
                return None
        if known and known.log != chosen.source.name:
            stored = {index: each[name] for index, each in enumerate(self._logged) if name in each}
            if chosen.source.held_out and known.log.endswith(EVENT_FILE):
                self._forget(name)
            elif (index := chosen.disagreement(stored)) is not None:
                self._refuse(name, chosen, None, index)
                return None
        return chosen

    def _refuse(self, name: str, chosen: Match, other: Match | None, index: int) -> None:
        self._claimed.add(name.casefold())
        save = self._saves.all[index].checkpoint.name
        if (
            other
            and name in self.alignments
            and index in chosen.values
            and self._logged[index].get(name) is not None
        ):
            # Both logs are there to be read again, so nothing is lost by believing neither.
            self._forget(name)
        if other and other.source is chosen.source:
            text = (
                f"{chosen.source.title} has two kinds of row with {name}, "
                f"which give {chosen.values[index]:.6g} and "
                f"{other.values[index]:.6g} for {save}: pick one kind with a regex in [[watch.metrics]]"
            )
        else:
            text = advice.about_disagreement(
                self._saves, chosen.source, other.source if other else None, name, save
            )
        self._warn(name, text)

    def _forget(self, name: str) -> None:
        del self.alignments[name]
        for values in self._logged:
            values.pop(name, None)

    def _take(self, name: str, match: Match, matches: dict[str, Match]) -> None:
        self.alignments[name] = replace(match.alignment, log=match.source.name, revision=REVISION)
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
        for index in match.unclear:
            self._logged[index].pop(name, None)
            if name.casefold() in self._wanted:
                self.needed[index] += (f"its {name} has two readings",)
        if match.unclear:
            names = [self._saves.all[index].checkpoint.name for index in match.unclear]
            self._warn(name, advice.about_unclear(match, name, names))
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

    def _counts_the_saves(self, name: str, match: Match | None) -> bool:
        """A log with a counter has a row for nearly each save, and it ends, or once ended, where they do."""
        alignment, count = self.alignments[name], len(self._logged)
        if alignment.counter == "line" or sum(name in each for each in self._logged) < max(
            2, 0.8 * (count - 1)
        ):
            return False
        if alignment.counter == LABEL:
            return match is not None and len(match.counters) > 1
        return alignment.is_confirmed or (match is not None and match.ends_with_the_saves)

    def _with_own_scores(self) -> list[dict[str, float]]:
        saves = self._saves.all
        claimed = self._claimed | {name for name, (source, _) in self._doubts.items() if source.settings}
        metrics = [dict(values) for values in self._logged]
        for found, save in zip(metrics, saves, strict=True):
            # A log that is written for the eye rounds what the trainer's own record has in full.
            for name, exact in (save.clues.own_scores or {}).items():
                if name in found and found[name] == round(found[name], 4) and agree(found[name], exact):
                    found[name] = exact
            for name, value in save.clues.name_scores.items():
                if f"name/{name}".casefold() in self._wanted:
                    found[f"name/{name}"] = value
        for tables in ([save.own for save in saves], [save.clues.name_scores for save in saves]):
            names = {name for table in tables for name in table}
            names = {
                name for name in names if name.casefold() not in claimed and is_listed(name, self._wanted)
            }
            claimed |= {name.casefold() for name in names}
            for found, table in zip(metrics, tables, strict=True) if names else ():
                found.update((name, value) for name, value in table.items() if name in names)
        return metrics

    def _check(self, metric: Metric) -> None:
        """Say why a wanted metric is missing, and withhold one that would be ranked backwards."""
        name = metric.name.casefold()
        scores = [score for each in self.metrics if (score := metric.score(each)) is not None]
        if name in self._doubts and name not in self._matched and (not scores or name in self._claimed):
            self.warnings.append(self._doubts[name][1])
        if text := why_backwards(metric, self._saves.all, scores, is_logged=name in self._claimed):
            self.warnings.append(text)
            self.metrics = [
                {key: value for key, value in each.items() if key.casefold() != name} for each in self.metrics
            ]

    def _warn(self, name: str, text: str) -> None:
        if name.casefold() in self._wanted:
            self.warnings.append(text)
