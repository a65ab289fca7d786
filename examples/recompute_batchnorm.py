"""An `on_average` hook that measures an average's BatchNorm statistics on the training data.

The mean of several models' statistics is only near the statistics of their mean. For `last5.pt` this writes
`last5.bn.pt`. It leaves the average itself alone, since ckptd would notice the change and make it again.

[hooks]
on_average = ["python", "examples/recompute_batchnorm.py"]
"""

import json
import sys
from pathlib import Path

import digits
import torch
from torch.optim.swa_utils import update_bn

if __name__ == "__main__":
    average = Path(json.load(sys.stdin)["output"])
    model = digits.load(average)
    images, _ = digits.split("train")
    update_bn(images.split(100), model)
    # Written under another name first, so that a reader never meets half a file.
    partial = average.with_name(f".{average.name}.bn.tmp")
    torch.save({"model": model.state_dict()}, partial)
    partial.replace(average.with_suffix(f".bn{average.suffix}"))
