"""What the words in a name say about the numbers beside them, and about the file."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache


class Role(Enum):
    EPOCH = auto()
    STEP = auto()
    # Progress in some other unit: checkpoint-5, episode_300.
    COUNT = auto()
    # No word says what it is: 100.pt, G_100.pth.
    BARE = auto()
    # It ends a word that means nothing here: lenet15.
    GLUED = auto()
    # It ends a word so short that it is mostly a setting: QF10, h256.
    TAG = auto()
    # It follows "batch", and so is either progress or a batch size.
    BATCH = auto()
    SCORE = auto()
    # A fraction that no word explains.
    FRACTION = auto()
    # It tells one experiment, or one part of a save, from another.
    FIXED = auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EPOCH = _words("epoch epochs epoc ep eps")
_STEP = _words("step steps iter iters iteration iterations itr it update updates gs ba timesteps")
_COUNT = _words("checkpoint ckpt chkpt chkpnt ckp snapshot episode episodes round kimg milestone")
_MODEL = _words("model models net weights params save g d gen disc generator discriminator ema")
_SCORE = _words(
    "loss acc accuracy wer cer ter err error ppl perplexity bleu auc auroc score metric val valid reward "
    "psnr ssim iou miou dice map mse rmse mae fid eer nll prec precision recall rouge"
)
_FIXED = _words(
    "fold folds cv seed seeds sd rank shard layer layers part split trial run exp experiment version ver v "
    "worker gpu node proc client task class label subject member ensemble expert agent head heads block dim "
    "size hidden width depth bs lr wd dropout alpha beta gamma lambda temp sigma ratio stage phase level "
    "scale rep repeat id idx index chunk sample speaker of job k n tp pp dp mp ws consolidated shot bit bits"
)
# In `ensemble_model_2` the number counts what the first word names.
_COLLECTIONS = _words("ensemble member expert fold seed client worker shard trial")
_ARCHITECTURE = re.compile(r"(res|dense|dark|reg|mobile|hr)net|resnext|vgg|wrn|yolo|gpt|llama|vit|^top$|^fp$")
_ALIAS = _words("best last latest final top")
_AVERAGE = _words("avg ave average averaged soup merged")
_SPLIT = _words("train training test dev eval validation return")
_OPTIMIZER = re.compile(r"opt|optim[a-z]*|opimizer|adamw?|sgd")
_STATE = _words(
    "scheduler sched lrs scaler rng random state states trainer vecnormalize dataloader loader sampler"
)

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LAST_WORD = re.compile(r"([A-Z]?[a-z]+|[A-Z]+)([-_=.: ]{0,2})$")
_FIRST_WORD = re.compile(r"([-_ ]?)([A-Za-z]+)")
_SUFFIX = re.compile(r"(?:\.(?:pth|pt|ckpt)\.tar|\.weights\.h5|\.[A-Za-z][A-Za-z0-9]{0,11})$")

TENSOR_SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar", ".t7", ".pkl", ".npz"),
    *(".h5", ".hdf5", ".keras", ".distcp", ".model", ".chkpt", ".torch"),
)
# What a run produces, as opposed to what it is resumed or loaded from.
_OUTPUTS = _words(
    "png jpg jpeg gif svg pdf bmp tif tiff webp eps html wav flac mp3 ogg mp4 avi mov ply obj nii "
    "log out err csv tsv jsonl npy parquet arrow tfrecord ark scp wandb"
)
_DOCUMENTS = _words("json txt md yaml yml toml ini cfg xml py pyc sh ipynb c h cpp cu js so pbtxt")
# What a marker says of a save that is being written.
UNFINISHED = "unfinished|incomplete|in[-_]?progress|writing|saving|pending"
_LEFTOVER = re.compile(
    r"^\.|~$|\.(?:bak|backup|old|orig|lock)$|\.tempstate| copy\b| \(\d+\)"
    rf"|(?<![a-z])(?:tmp|unfinished|incomplete)(?![a-z])|[-_.](?:temp|part|partial|{UNFINISHED})(?:\.[a-z]+\d?)*$"
    # Python's tempfile puts eight random characters after "tmp", or after Chainer's "tmp" and a name.
    r"|^tmp(?:[a-z0-9_]{8}\.|.*[a-z0-9_]{8}$)"
    # Before a number, "temp" is a temperature.
    r"|^temp[-_.](?!\d)",
    re.IGNORECASE,
)


def words_of(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


def suffix_of(name: str) -> str:
    match = _SUFFIX.search(name)
    return match[0] if match else ""


def _extension(name: str) -> str:
    _, dot, extension = name.rpartition(".")
    return extension.lower() if dot else ""


def is_output(name: str) -> bool:
    """A plot, a log or a prediction."""
    return _extension(name) in _OUTPUTS or "tfevents" in name


def may_hold_tensors(name: str) -> bool:
    """Extensions are often missing or made up, so this rules out only those that are well known."""
    extension = _extension(name)
    return extension not in _OUTPUTS and extension not in _DOCUMENTS and "tfevents" not in name


def is_leftover(name: str) -> bool:
    """A hidden file, a temporary one or someone's backup."""
    return _LEFTOVER.search(name) is not None


def is_alias(text: str) -> bool:
    return not _ALIAS.isdisjoint(words_of(text))


def counter_named(key: str) -> str:
    """The unit of a key such as `best_epoch` or `global_step`. Empty for `epochs` and `warmup_step`."""
    *before, last = words_of(key) or [""]
    if not all(
        word in _ALIAS or word in _COUNT or word in ("global", "current", "resume") for word in before
    ):
        return ""
    return "epoch" if last == "epoch" else "step" if last in ("step", "iter", "iteration", "update") else ""


def names_a_result(key: str) -> bool:
    """Whether a key holds a score or a time, as opposed to a setting."""
    return any(word in _SCORE or word in ("time", "timestamp", "date", "at") for word in words_of(key))


def is_average(text: str) -> bool:
    """True of `avg_10.pt`, but not of `avg_val_loss=0.3`."""
    words = words_of(text)
    following = [*words[1:], ""]
    return any(
        word in _AVERAGE and after not in _SCORE and after not in _SPLIT
        for word, after in zip(words, following, strict=False)
    )


@lru_cache(maxsize=1024)
def names_optimizer(name: str) -> bool:
    return any(_OPTIMIZER.fullmatch(word) for word in words_of(name))


def names_training_state(name: str) -> bool:
    words = words_of(name)
    return names_optimizer(name) or not _STATE.isdisjoint(words) or {"replay", "buffer"} <= set(words)


def names_only_training_state(name: str) -> bool:
    """True of `rng_5.pkl`, but not of `states_5.pkl`, which may hold what an agent saw."""
    words = (word for word in words_of(name) if word not in ("state", "states", "random"))
    return name.endswith(TENSOR_SUFFIXES) and names_training_state(" ".join(words))


def names_resume_state(path: str) -> bool:
    """True of `loader/5.json` and `data_state/5.pt`, but not of `hidden_states/5.pt`."""
    words = words_of(path)
    is_of_data = "state" in words and not {"data", "dataset", "iterator"}.isdisjoint(words)
    return is_of_data or names_training_state(" ".join(set(words) - {"state", "states", "random", "trainer"}))


def _role_of_word(word: str) -> Role | None:
    if word in _EPOCH or word.endswith("epoch"):
        return Role.EPOCH
    if word in _STEP or word in ("globalstep", "niter", "nstep"):
        return Role.STEP
    if word in _FIXED or word.endswith(("fold", "seed")):
        return Role.FIXED
    if word in _COUNT:
        return Role.COUNT
    if word in _SCORE:
        return Role.SCORE
    return Role.BATCH if word == "batch" else None


def _role_of_integer(before: str, after: str, is_last: bool) -> Role:
    leading, trailing = _LAST_WORD.search(before), _FIRST_WORD.match(after)
    word, glued = (leading[1].lower(), not leading[2]) if leading else ("", False)
    role = _role_of_word(word)
    if word in _MODEL and not _COLLECTIONS.isdisjoint(words_of(before)[-2:-1]) and is_last:
        role = Role.FIXED
    if trailing:
        unit, touches = trailing[2].lower(), not trailing[1]
        # In `5_loss_0.3` the word belongs to the number after it.
        owned = not is_last and len(after) - trailing.end() <= 1
        unit_role = _role_of_word(unit)
        if unit == "of" and role not in (Role.EPOCH, Role.STEP):
            return Role.FIXED
        if unit == "k" and touches:
            return role or Role.STEP
        if touches and not (owned and role):
            return unit_role or (role or Role.BARE if unit in _MODEL or unit == "th" else Role.FIXED)
        counts = unit_role in (Role.EPOCH, Role.STEP) or unit in ("fold", "seed")
        # In `agent_5000_steps` the number belongs to the word after it.
        if unit_role and counts and not owned and (role in (None, Role.COUNT) or unit.endswith("steps")):
            return unit_role
    if role or not glued or word in _MODEL:
        return role or Role.BARE
    if _ARCHITECTURE.search(word):
        return Role.FIXED
    return Role.EPOCH if word == "e" else Role.TAG if len(word) <= 2 else Role.GLUED


def _role_of_fraction(earlier: str, before: str) -> Role:
    leading = _LAST_WORD.search(before)
    if leading is None and earlier.lower().endswith(("_f", "-f", "top", "map", "@")):
        return Role.SCORE  # a digit ends the metric's name: val_f1=0.9
    if re.search(r"(?:mAP|mIoU)[-_=]?$", before):
        return Role.SCORE
    role = _role_of_word(leading[1].lower()) if leading else None
    return role if role in (Role.SCORE, Role.FIXED, Role.EPOCH, Role.STEP) else Role.FRACTION


@lru_cache(maxsize=4096)
def roles_of(texts: tuple[str, ...], integers: Sequence[bool]) -> tuple[Role, ...]:
    """The role of each number in a name, from the texts before, between and after the numbers."""
    return tuple(
        _role_of_integer(texts[index], texts[index + 1], index == len(integers) - 1)
        if integer
        else _role_of_fraction(texts[index - 1] if index else "", texts[index])
        for index, integer in enumerate(integers)
    )
