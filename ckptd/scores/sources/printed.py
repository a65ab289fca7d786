"""What `ckptd run` has kept of its command's output is the last resort for a score."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ckptd.model.layout import is_output_log
from ckptd.model.metric import meaning_of, phases_for
from ckptd.scores.sources.source import ScoreSource


def printed_last(sources: Sequence[ScoreSource], own: Collection[str]) -> list[ScoreSource]:
    """Takes from the output each metric that another log has, or that is in `own`, under any spelling."""
    logs = [each for each in sources if each.settings or not is_output_log(each.name)]
    if len(logs) == len(sources):
        return logs
    known = set(map(meaning_of, own))
    for log in logs:
        meanings = (meaning_of(track.key.name) for track in log.tracks)
        known |= {(phase or log.phase, quantity) for phase, quantity in meanings}

    def is_known(name: str) -> bool:
        return any((phase, meaning_of(name)[1]) in known for phase in phases_for(name))

    printed = (each for each in sources if each not in logs)
    return logs + [
        replace(each, tracks=[track for track in each.tracks if not is_known(track.key.name)])
        for each in printed
    ]
