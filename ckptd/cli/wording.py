"""Flags are validated as the config's keys. This says what is wrong with them in the flags' own names."""

import re

# How a message about flags starts.
_ORIGIN = re.compile(r"^(average|the policy flags|the policy): (average: )?")
_KEY = re.compile(r"^(?:average\.)?(weights|decay|evaluate): ")
_PHRASES = {
    "one of last, best and running, or soup": "one of --last, --best and --running, or --soup",
    'soup goes with best = N or last = N, not with running or last = "auto"': (
        "--soup goes with --best N or --last N, not with --running or --last auto"
    ),
    "weights does not apply": "--weights does not apply",
    '"ema" and decay go together, as in decay = 0.9': "ema and --decay go together, as in --decay 0.9",
    "from_step is after to_step": "--from-step is after --to-step",
    "weights must be finite": "--weights must be finite",
    " weights do not fit": " --weights do not fit",
}
_NEEDS_METRIC = "set by, or best_by"


def in_flags(message: str, command: str | None) -> str:
    """A message about a config file is left as it is."""
    if _ORIGIN.match(message) or (command == "average" and message.startswith("the average ")):
        message = _KEY.sub(r"--\1: ", _ORIGIN.sub("", message))
        fix = "add --by METRIC" if command == "average" else "add --best-by, or write --average best:N:METRIC"
        more = {
            _NEEDS_METRIC: fix,
            "needs evaluate": "needs --evaluate",
            "give one a name": "drop an --average",
        }
        for keys, flags in (_PHRASES | more).items():
            message = message.replace(keys, flags)
    return message
