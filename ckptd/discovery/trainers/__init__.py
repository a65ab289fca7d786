"""The conventions of each trainer. A new one is a module, and one line here. The first that fits wins."""

from ckptd.discovery.trainers.base import Trainer
from ckptd.discovery.trainers.chainer import Chainer
from ckptd.discovery.trainers.dcp import DistributedCheckpoint
from ckptd.discovery.trainers.deepspeed import DeepSpeed
from ckptd.discovery.trainers.espnet2 import Espnet2, EspnetLightning
from ckptd.discovery.trainers.fairseq import Fairseq
from ckptd.discovery.trainers.icefall import Icefall
from ckptd.discovery.trainers.keras import Keras
from ckptd.discovery.trainers.lightning import Lightning
from ckptd.discovery.trainers.megatron import Megatron
from ckptd.discovery.trainers.orbax import Orbax
from ckptd.discovery.trainers.returnn import Returnn
from ckptd.discovery.trainers.speechbrain import SpeechBrain
from ckptd.discovery.trainers.stable_baselines import StableBaselines
from ckptd.discovery.trainers.tensorflow import TensorFlow
from ckptd.discovery.trainers.timm import Timm
from ckptd.discovery.trainers.transformers import Transformers

TRAINERS: tuple[Trainer, ...] = (
    EspnetLightning(),
    Lightning(),
    Transformers(),
    Espnet2(),
    Megatron(),
    DeepSpeed(),
    DistributedCheckpoint(),
    Orbax(),
    SpeechBrain(),
    StableBaselines(),
    TensorFlow(),
    Keras(),
    Chainer(),
    Fairseq(),
    Timm(),
    Icefall(),
    Returnn(),
)
