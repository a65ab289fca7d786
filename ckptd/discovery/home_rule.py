"""Whether a run's trainer may trip over an entry that ckptd adds to it."""

import re
from collections.abc import Sequence

from ckptd.discovery.assembly import Group
from ckptd.discovery.entries import Kind, Place
from ckptd.discovery.words import TENSOR_SUFFIXES, is_leftover, may_hold_tensors
from ckptd.model.layout import AVERAGED, LOCAL_CONFIG, is_home_name, is_state
from ckptd.model.run import Checkpoint


def takes_no_entries(
    places: Sequence[Place], series: Sequence[Group], loose: Sequence[Checkpoint], output_dirs: set[str]
) -> bool:
    """True if its checkpoints are directories, or if it holds nothing but saves, companions and aliases.

    Such a trainer finds its saves by listing the directory, and takes every entry for one.
    """
    saves = [save for group in series for save in group.saves if not is_state(save.item.entry.name)]
    if any(save.item.entry.kind is Kind.DIRECTORY for save in saves):
        return True
    steps = {number for save in saves for number in (save.step, *save.counters.values())}
    names = [*(save.item.entry.name for save in saves), *(each.name for each in loose)]
    known = {part for name in (*names, *(place.prefix for place in places)) for part in name.split("/")}
    known |= {AVERAGED, LOCAL_CONFIG, *(name.partition("/")[0] for name in output_dirs)}

    def belongs(name: str, is_file: bool) -> bool:
        if name in known or is_leftover(name) or is_home_name(name):
            return True
        numbers = [int(number) for number in re.findall(r"[0-9]{1,15}", name)]
        if is_file and may_hold_tensors(name):
            return bool(numbers) or name.endswith(TENSOR_SUFFIXES)
        # A plot, a score file or a directory of state that goes with one save.
        return len(numbers) == 1 and numbers[0] in steps

    return all(
        all(belongs(name, True) for name in place.listing.files)
        and all(belongs(name, False) for name in place.listing.directories)
        for place in places
    )
