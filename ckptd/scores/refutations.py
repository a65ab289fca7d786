"""Refutes the readings of a track that the files speak against. Nothing here breaks a tie.

Each function of `REFUTATIONS` gets a reading and all that still stand, and returns its reason or nothing.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from ckptd.scores.numbering import STEP_STRIDE
from ckptd.scores.own import telling_scores
from ckptd.scores.readings import AT_ONCE_SECONDS, Reading
from ckptd.scores.sources.ownership import Whose
from ckptd.scores.sources.segment import agree

Rivals = Sequence[Reading]

# Two counters of one training in different units differ by a factor of two or more, less a little lag.
_OTHER_UNIT = 1.8
# In epochs: a row comes shortly before its save, or after it and a validation.
_EARLIEST, _NEAR_BEFORE, _NEAR_AFTER, _LATEST = -0.6, -0.2, 0.4, 0.8
# By this share, one epoch takes longer than another.
_JITTER = 0.1
_OWN_SCORES, _MISSES = 8, 4
# How well a count fits where a training begins: not at all, only with an entry from before it, or plainly.
_UNFIT, _BEFORE_TRAINING, _PLAIN = range(3)


def _is_even(numbers: Sequence[float]) -> bool:
    return len({later - earlier for earlier, later in pairwise(numbers)}) <= 1


def _counts_something_else(reading: Reading, rivals: Rivals) -> str:
    """What the two counters are called, and what else the checkpoints hold."""
    numbering, counter, source, track = reading.numbering, reading.counter, reading.source, reading.track
    unit, settings = numbering.unit, source.settings
    is_told = settings and (settings.step or (settings.regex and not numbering.repeats) or settings.is_mapped)
    if counter == "line" and reading.segment.changes_of_kind > 2 and not _is_sure(reading):
        return "its lines are of several kinds, so their places count nothing"
    if counter == "line" or (is_told and (len(track.key.counters) == 1 or reading.is_scaled)):
        return ""
    if counter == "epoch" and not reading.is_scaled and not reading.saves.end_epochs(numbering):
        return "the checkpoints are not at the ends of epochs"
    if track.key.is_carried and counter != "epoch":
        columns = (each.segment.column(counter)[-20:] for each in rivals if each.counter == counter)
        if not any(_is_even(steps[1:-1] if len(steps) > 4 else steps) for steps in columns):
            return "the step above each score is only the last one that happened to be printed"
    if reading.is_scaled:
        return "both count epochs" if unit == counter == "epoch" else ""
    if unit and (unit == "epoch") != (counter == "epoch") and "epoch" in track.key.counters:
        # A name such as `iter_21.pt` may count epochs all the same.
        is_shown = is_near(reading) and reading.end == reading.top
        return "" if is_shown else "one counts epochs and the other steps"
    return ""


def _own_scores_agree(reading: Reading) -> bool:
    """A score in the checkpoints or their names is in the log at these rows, by any name or in per cent."""
    # Each track has places of its own, so those prove nothing for another.
    its_track = reading.track if reading.counter == "line" else None
    if (known := reading.source.proofs.get((reading.alignment, its_track))) is not None:
        return known
    pairs = zip(reading.numbering.numbers[-_OWN_SCORES:], reading.saves.all[-_OWN_SCORES:], strict=True)
    own: dict[str, list[tuple[float, float]]] = {}
    for number, save in pairs:
        for name, score in telling_scores(save.checkpoint.name, save.clues).items():
            if number is not None:
                own.setdefault(name, []).append((reading.alignment.row(number), score))
    is_proven = False
    for track in [its_track] if its_track else reading.source.tracks:
        for name, scores in own.items() if track.parts and reading.counter in track.counters else ():
            logged = ((score, track.at(reading.counter, row)) for row, score in scores)
            found = [(score, value) for score, value in logged if value is not None]
            is_enough = len({score for score, _ in found}) >= (2 if name == track.key.name else 3)
            is_enough |= name == track.key.name and len(scores) == len(found) == 1
            is_proven |= is_enough and any(
                all(agree(factor * score, value) for score, value in found) for factor in (1, 100)
            )
    return reading.source.proofs.setdefault((reading.alignment, its_track), is_proven)


def is_near(reading: Reading) -> bool:
    """Its rows came with its saves. A file's time, which a late flush moves, shows no count from 2."""
    segment = reading.segment
    if not segment.times and _counts_from_two(reading) and reading.end == reading.numbering.top:
        return False
    return segment.is_timed and reading.lag is not None and _NEAR_BEFORE <= reading.lag <= _NEAR_AFTER


def _may_follow_a_pause(reading: Reading) -> bool:
    """Its last row is from after a save that was due and never came, so its time shows nothing."""
    overdue = (reading.end - reading.top - reading.gap) / reading.alignment.scale + (reading.lag or 0)
    return overdue > _JITTER and not reading.segment.times and _is_even(reading.rows)


def _is_exact(reading: Reading) -> bool:
    """The rows are at the very numbers of the saves, and the last did not come before its save."""
    numbering = reading.numbering
    if reading.alignment.offset or reading.is_scaled or len(reading.segments) > 1:
        return False
    rows = numbering.sorted[0], numbering.sorted[-1], numbering.stride
    # A log that is older than all the saves was put there by hand.
    is_put = reading.segment.written < min(numbering.times.values(), default=0)
    is_before = reading.saves.are_timed and reading.segment.written < numbering.times.get(numbering.top, 0)
    is_early = (reading.lag or 0) < _EARLIEST or (is_before and reading.goes_on)
    is_level = len(numbering.sorted) > 2 and rows == (reading.low, reading.end, reading.row_stride)
    return is_level and (is_put or not is_early)


def _another_fits_exactly(reading: Reading, rivals: Rivals) -> str:
    """Only the time of its rows can speak for a reading then."""
    is_timely = reading.lag is not None and _EARLIEST <= reading.lag < _LATEST
    is_refuted = not (_is_exact(reading) or is_timely or reading.is_stored or _is_sure(reading)) and any(
        _is_exact(each) and each.track is reading.track and _is_same_unit(each, reading) for each in rivals
    )
    return "under another reading, the rows have just the checkpoints' numbers" * is_refuted


def _its_counter_fits_exactly(reading: Reading, rivals: Rivals) -> str:
    """A rare score takes its epoch from lines that come in each epoch, and those show how the log counts."""
    numbering, key = reading.numbering, reading.track.key
    is_shifted = reading.alignment.offset and not (reading.is_scaled or _is_sure(reading) or is_near(reading))
    if not (is_shifted and key.is_carried and reading.counter == "epoch" and reading.saves.are_timed):
        return ""
    until = numbering.times.get(numbering.top, 0) + _NEAR_AFTER * numbering.pace
    tracks = (each for each in reading.source.tracks if len(each.parts) == 1 and not each.key.is_carried)
    is_shown = len(numbering.sorted) > 2 and any(
        each.counters == ("epoch",)
        and not (each.last.is_part or any(one.count > 2 for one in each.unclear.values()))
        and each.written < until
        and list(each.epochs) == numbering.sorted
        for each in (one.parts[0].segment for one in tracks)
    )
    has_plain = any(not each.alignment.offset and _is_same_unit(each, reading) for each in rivals)
    return "the lines above its rows have just the checkpoints' numbers" * (is_shown and has_plain)


def _is_sure(reading: Reading) -> bool:
    """The user or the checkpoints vouch for it, however far its log reaches."""
    settings = reading.source.settings
    return (
        bool(settings and settings.is_mapped) or reading.alignment.is_confirmed or _own_scores_agree(reading)
    )


def is_confirmed(reading: Reading) -> bool:
    """Whether a sole survivor will stand even if its log later runs far past the saves."""
    is_level = len(reading.numbering.sorted) > 2 and 0 <= reading.end - reading.top < reading.gap
    return is_level or reading.alignment.is_confirmed or _own_scores_agree(reading)


def _own_scores_differ(reading: Reading, rivals: Rivals) -> str:
    is_refuted = not _own_scores_agree(reading) and any(map(_own_scores_agree, rivals))
    return "the checkpoints' own scores are in other rows" * is_refuted


def _was_known_before_its_epoch(reading: Reading, _: Rivals) -> str:
    """Such a row is of the save before, so the first save has the second row. That needs the first save."""
    if not (reading.segment.is_printed_during_training and reading.counter == "epoch") or _is_sure(reading):
        return ""
    first = reading.numbering.sorted[0]
    is_refuted = first > 1 or reading.alignment.row(first) != reading.low + 1
    return "a score that is printed during an epoch is that of the epoch before" * is_refuted


def _came_with_its_save(reading: Reading) -> bool:
    return is_near(reading) and abs(reading.lag or 0) < _JITTER


def _was_measured_within_its_epoch(reading: Reading, _: Rivals) -> str:
    is_refuted = reading.is_within_epochs and not (_is_sure(reading) or _came_with_its_save(reading))
    return "the training went on after each of its rows, in the same epoch" * is_refuted


def _may_be_another_trainings(reading: Reading, _: Rivals) -> str:
    is_shared = reading.saves.has_concurrent and reading.track.whose is Whose.SHARED
    is_refuted = is_shared and not (
        reading.source.settings or reading.is_stored or _is_sure(reading) or _came_with_its_save(reading)
    )
    return "another training saved beside this one, and the rows may be its own" * is_refuted


def _meets_no_row(reading: Reading, _: Rivals) -> str:
    """Saves 100, 200 never meet rows 101, 201. Saves 2, 4 may yet meet rows 3, 6."""
    if reading.meets_a_row or _is_sure(reading):
        return ""
    saves = reading.numbering.stride if len(reading.rows) > 1 or reading.top >= STEP_STRIDE else 1
    grid = math.gcd(reading.row_stride, round(saves * reading.alignment.scale)) or 1
    misses = sum(reading.low < row < reading.high for row in reading.rows)
    is_refuted = (reading.rows[0] - reading.low) % grid or misses >= (1 if saves >= STEP_STRIDE else _MISSES)
    return "no checkpoint has a row" if is_refuted else ""


def _met(reading: Reading) -> int:
    return sum(reading.segment.may_have(reading.counter, row) for row in reading.rows)


def _meets_one_row_only(reading: Reading, rivals: Rivals) -> str:
    """Saves 99, 199 and 299 have rows 99 and 199, though an evaluation after the training is at 300."""
    if reading.numbering.stride < STEP_STRIDE or _is_sure(reading) or _met(reading) != 1:
        return ""
    alike = (each for each in rivals if each.track is reading.track and _is_same_unit(each, reading))
    is_refuted = any(_met(each) >= max(2, len(each.rows) - 1) for each in alike)
    return "only one checkpoint has a row, and under another reading all the others do" * is_refuted


def is_far(reading: Reading) -> bool:
    # The offset is left out, since a count from 0 and one from 1 are in the same unit.
    top, gap = reading.numbering.top * reading.alignment.scale, reading.gap
    return reading.end >= max(top + 2 * gap - (gap > 2), _OTHER_UNIT * top, 3)


def is_behind(reading: Reading) -> bool:
    return reading.high < reading.alignment.row(reading.numbering.live[-2:][0]) - 1


def _are_records(reading: Reading) -> bool:
    """The saves are at just those rows that beat all earlier rows, as where a script saves only its best."""
    rows, segment = reading.rows, reading.segment
    column = segment.column(reading.counter)
    records = (
        [column[at] for at in segment.records(maximize=each) if column[at] >= rows[0]]
        for each in (False, True)
    )
    return not _is_even(rows) and rows in records


def _runs_far_past(reading: Reading, _: Rivals) -> str:
    """Saves 400, 800 and rows up to 3200 count different things, unless the training went on unsaved."""
    numbering = reading.numbering
    if not is_far(reading) or _is_sure(reading):
        return ""
    is_irregular = not _is_even(numbering.sorted)
    if reading.counter == "epoch" and not reading.is_scaled and (numbering.unit == "epoch" or is_irregular):
        return ""
    since = reading.segment.written - numbering.times.get(numbering.live[-1], 0)
    expected = numbering.pace * (reading.end - reading.top) / reading.alignment.scale
    # A log that ended before the newest save is an earlier training's, and gives that save no score.
    is_explained = reading.saves.are_timed and (
        0.7 * expected < since < 1.3 * expected or since < -expected - 1
    )
    return "" if is_explained or _are_records(reading) else "the log runs far past the checkpoints"


def _stops_far_short(reading: Reading, rivals: Rivals) -> str:
    """A late evaluation stops short too, but its rows are at saves, and no other counter ends with them."""
    if not is_behind(reading) or reading.is_stored:
        return ""
    level = [each for each in rivals if not (is_behind(each) or is_far(each) or _is_same_unit(each, reading))]
    is_between = reading.low < reading.high and reading.row_stride < reading.numbering.stride
    is_outdone = any(not each.is_scaled and each.meets_a_row for each in level)
    # Lines have no numbers of their own, so there must be about one for each save.
    is_short = reading.counter == "line" or (is_between and _OTHER_UNIT * reading.high <= reading.top)
    return (
        "the log stops far short of the checkpoints"
        if is_outdone or (is_short and not _is_sure(reading))
        else ""
    )


def _is_same_unit(one: Reading, other: Reading) -> bool:
    is_alike = (one.counter, one.alignment.scale) == (other.counter, other.alignment.scale)
    return is_alike and one.numbering.counts_like(other.numbering)


def _ends_elsewhere(reading: Reading, rivals: Rivals) -> str:
    """A scale is made to fit, so it counts only where the two end together and nothing plainer does."""
    if not reading.is_scaled or _is_sure(reading):
        return ""
    has_plain = any(not (each.is_scaled or is_behind(each)) and each.meets_a_row for each in rivals)
    # Where rows are denser than saves, each save has one, or else the scale fits only the end.
    due = sum(reading.low <= row <= reading.high for row in reading.rows) * (reading.row_stride < reading.gap)
    is_level = abs(reading.end - reading.top) <= reading.gap and _met(reading) >= max(2, due - 1)
    return "" if is_level and not has_plain else "the log does not end with the checkpoints"


def _first_save_has_no_row(reading: Reading, _: Rivals) -> str:
    """Only a checkpoint 0 is from before the training. Times may show that the log was begun anew."""
    is_refuted = _lacks_first_row(reading) and not _is_sure(reading) and not is_near(reading)
    return "checkpoint 1 would have no row" * is_refuted


def _lacks_first_row(reading: Reading) -> bool:
    has_first = reading.shift in reading.numbering.sorted[:2]
    return has_first and reading.low < reading.high and _counts_from_two(reading)


def _counts_from_two(reading: Reading) -> bool:
    one = reading.shift * reading.alignment.scale
    return reading.alignment.offset == reading.shift and reading.row_stride <= reading.low == one


def _written_with_another_save(reading: Reading, rivals: Rivals) -> str:
    """A row and its save are seconds apart, and other saves an epoch away."""
    if reading.lag is None or reading.alignment.is_confirmed:
        return ""
    # A file's time shows a row to be too early even if other lines came after it.
    is_early = reading.lag < _EARLIEST and any(
        _EARLIEST <= each.lag < _LATEST for each in rivals if each.lag is not None
    )
    is_early &= not _may_end_with_an_extra_row(reading)
    if reading.counter == "line" and reading.saves.are_timed and reading.lag < _EARLIEST:
        # The lines of an earlier start shift the places by any number, for which there is no reading.
        is_early |= reading.segment.written >= min(reading.numbering.times.values(), default=math.inf)
    near = (each for each in rivals if is_near(each) and not _may_follow_a_pause(each))
    # A restart may take just as long as an epoch, so one time does not outweigh where the saves begin.
    near = (each for each in near if each.segment.times or _start(each) > _UNFIT or _start(reading) < _PLAIN)
    is_late = reading.lag > _LATEST and not all(map(_lacks_first_row, near))
    is_late &= bool(reading.segment.times) or not _is_exact(reading)
    return "its rows were written with other checkpoints" * (is_early or is_late)


def _may_end_with_an_extra_row(reading: Reading) -> bool:
    """An evaluation after the training may be logged as one more epoch, and then gives the file its time."""
    numbering, segment = reading.numbering, reading.segment
    begins_level = (
        not reading.alignment.offset and reading.low == numbering.sorted[0] == numbering.stride == 1
    )
    is_later = segment.written > numbering.times.get(numbering.top, 0) + AT_ONCE_SECONDS
    return begins_level and is_later and reading.end == reading.top + 1 and not segment.times


def _is_not_the_stored_one(reading: Reading, rivals: Rivals) -> str:
    # An offset may have stood in for early scores, which it does only until a restart.
    is_spared = reading.alignment.is_early and is_near(reading)
    stored = (each for each in rivals if each.is_stored and not (is_spared and each.alignment.offset))
    is_refuted = not reading.is_stored and any(stored)
    return "checkpoints that are gone by now spoke against it" * is_refuted


def _is_not_the_next_trainings(reading: Reading, rivals: Rivals) -> str:
    """One script counts alike in each of its trainings, and only the last has left its time on the log."""
    known = reading.saves.of_followers.get((reading.source.name, reading.track.key))
    is_refuted = known and [each for each in rivals if each.alignment.is_like(known)] not in ([], [reading])
    return "the next training in the same log counts otherwise" * bool(is_refuted)


def _misses_the_records(reading: Reading, rivals: Rivals) -> str:
    is_refuted = not _are_records(reading) and any(
        _are_records(each) for each in rivals if each.track is reading.track
    )
    return "the checkpoints are at other rows, which set records" * is_refuted


def _fit(first: float, stride: float, base: int) -> int:
    """How well a count that begins at `first` fits counting from `base`: 5, 10 from 1, and 4, 9 from 0."""
    if first in (base, max(stride, 1) - 1 + base):
        return _PLAIN
    return _BEFORE_TRAINING if first == 0 else _UNFIT


def _start(reading: Reading) -> int:
    numbering, shift = reading.numbering, reading.shift
    # One save does not show how far apart they are, and nor does one row that more saves have followed.
    is_passed = len(numbering.sorted) == 2 or reading.segment.written < numbering.times.get(numbering.top, 0)
    is_too_soon = len(numbering.sorted) == 1 or (reading.low == reading.high and is_passed)
    if reading.saves.lost_first or (
        is_too_soon and (numbering.top < STEP_STRIDE or reading.counter == "epoch")
    ):
        return _UNFIT
    in_rows, offset = shift * reading.alignment.scale, reading.alignment.offset // shift
    names = numbering.sorted[0] / shift, numbering.stride / shift
    rows = reading.low / in_rows, reading.row_stride / in_rows
    bases = [(base + offset, base) for base in (0, 1) if base + offset in (0, 1)]
    return max((min(_fit(*names, one), _fit(*rows, other)) for one, other in bases), default=_UNFIT)


def _ends_together(reading: Reading) -> bool:
    """Equal last numbers prove nothing while a row or a save may still be due."""
    if reading.end != reading.top or not reading.saves.is_at_rest:
        return False
    numbering = reading.numbering
    early_by = numbering.times.get(numbering.top, 0) - reading.segment.written
    if reading.saves.are_timed and 0 < -_EARLIEST * numbering.pace < early_by:
        return False
    # A last row that came much later is no proof, unless the whole log may have been written late.
    is_late = (reading.lag or 0) > 2
    is_late |= reading.lag is None and reading.saves.are_timed and early_by < 0 and reading.low > 1
    is_plain = not reading.alignment.offset and reading.low <= 1 and len(reading.segments) == 1
    if reading.segment.is_timed and is_late and not is_plain:
        return False
    return not reading.goes_on


def _fits_the_ends_worse(reading: Reading, rivals: Rivals) -> str:
    """Saves 1, 2, 3 belong to rows 1, 2, 3. With rows 0 to 3, each end speaks for another reading."""
    start, ends = _start(reading), _ends_together(reading)
    # A training with more rows than saves may stop between two saves.
    may_stop = start > _UNFIT or reading.saves.lost_first
    ends |= may_stop and reading.row_stride < reading.gap and 0 < reading.end - reading.top < reading.gap
    for rival in rivals:
        if rival is reading or rival.track is not reading.track or not _is_same_unit(rival, reading):
            continue
        its_start, its_end = _start(rival), _ends_together(rival)
        is_better = its_start >= start and its_end >= ends and (its_end > ends or its_start > start == _UNFIT)
        # To set equal numbers aside takes both ends, and a copy may be from between a row and its save.
        is_trusted = reading.saves.are_timed or start == _UNFIT or reading.counter == "line"
        is_shifted = reading.alignment.offset and (its_start or reading.saves.are_timed)
        may_win = not rival.alignment.offset or is_shifted or (its_start and its_end and is_trusted)
        # A late flush seldom comes just one epoch late.
        is_on_time = reading.segment.is_timed and reading.lag is not None and abs(reading.lag) < _JITTER / 4
        if is_better and may_win and not (is_near(reading) or is_on_time):
            return "the checkpoints and the rows begin or end apart"
    return ""


def _counter_is_on_the_other_side(reading: Reading, rivals: Rivals) -> str:
    """Scores with no counter are with the one above them, or else they are early, and with the next."""
    earlies = [each for each in rivals if each.alignment.is_early]
    plains = [each for each in rivals if earlies and not each.alignment.is_early]
    if reading.is_stored:
        return ""
    if reading in earlies and any(_counter_comes_first(each, reading) for each in plains):
        return "each counter comes before its scores"
    closing = [each for each in earlies if plains and _scores_come_first(plains[0], each)]
    return "each counter comes after its scores" if closing and reading not in closing else ""


def _counter_comes_first(plain: Reading, early: Reading) -> bool:
    """The log ends with scores that came with their save, or only so do they begin where validations do."""
    if early.is_waiting and is_near(plain):
        return plain.saves.is_at_rest or not _begins_with_scores(plain, early)
    if early.is_under_headings and not _begins_with_scores(plain, early):
        return True
    first = plain.segments[0].column(plain.counter)
    if _begins_with_scores(plain, early) or len(first) < 2:
        return False
    stride = first[1] - first[0]
    fits = [max(_fit(each.low, stride, base) for base in (0, 1)) for each in (plain, early)]
    return fits[0] == _PLAIN and (fits[1] == _UNFIT or early.low - plain.low == stride)


def _scores_come_first(plain: Reading, early: Reading) -> bool:
    """Each counter has scores above it, even the first, and the last one came right after its save."""
    is_each = _begins_with_scores(plain, early) and early.end - plain.end == plain.row_stride
    is_after = early.lag is not None and early.lag <= _NEAR_AFTER
    is_after &= early.segment.written >= early.numbering.times.get(early.numbering.top, math.inf)
    return is_each and is_after and plain.low < plain.high and early.end == early.top


def _begins_with_scores(plain: Reading, early: Reading) -> bool:
    return early.segments[0].lines[0] < plain.segments[0].lines[0]


def _scale_is_a_guess(reading: Reading, _: Rivals) -> str:
    if not reading.is_scaled or _is_sure(reading) or reading.is_stored or _are_records(reading):
        return ""
    # A scale that is made to fit the last row also fits its time, even if that row ends each epoch.
    starts_over = len(reading.segments) > 1 and not reading.segment.times
    is_counted = reading.counter == "line" and _start(reading) and _ends_together(reading)
    # Lines may begin before the training, so the last one has to be nearer to its save than a line is long.
    is_a_line_early = reading.counter == "line" and (reading.lag or 0) * reading.gap < _EARLIEST
    is_shown = is_counted or (is_near(reading) and reading.end == reading.top and not starts_over)
    is_shown &= not is_a_line_early
    return "" if is_shown else "nothing shows that the two count in this proportion"


REFUTATIONS: tuple[Callable[[Reading, Rivals], str], ...] = (
    _counts_something_else,
    _own_scores_differ,
    _was_known_before_its_epoch,
    _was_measured_within_its_epoch,
    _meets_no_row,
    _meets_one_row_only,
    _runs_far_past,
    _stops_far_short,
    _ends_elsewhere,
    _first_save_has_no_row,
    _another_fits_exactly,
    _its_counter_fits_exactly,
    _counter_is_on_the_other_side,
    _written_with_another_save,
    _is_not_the_stored_one,
    _misses_the_records,
    _is_not_the_next_trainings,
    _fits_the_ends_worse,
    _scale_is_a_guess,
    _may_be_another_trainings,
)


def refute(readings: Rivals) -> tuple[list[Reading], dict[Reading, str]]:
    """The survivors, and the reason against each of the others. Those that stood longest come last."""
    standing, reasons = list(readings), dict[Reading, str]()
    for refutation in REFUTATIONS:
        reasons |= {each: why for each in reversed(standing) if (why := refutation(each, standing))}
        standing = [each for each in standing if each not in reasons]
    return standing, reasons
