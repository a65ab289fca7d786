"""A shortcut for the commonest large job: the plain mean of 16-bit inputs.

Average pooling widens to float32, adds, divides and rounds once, as the general way does, but in one pass
where that takes two for each input. It gets -0 and overflow wrong, so it declines chunks with those.
"""

import numpy as np
import torch

from ckptd.formats.dtypes import INFINITY_BITS

# Every input's chunk is in memory at once.
MAX_INPUTS = 16
# Rows are padded to a multiple of this many numbers, whose sums fit the fastest cache.
LANES = 1024
_SIGN = 1 << 15


def suits(types: tuple[str, ...]) -> bool:
    """`types` are the target's and each input's."""
    return 2 <= len(types) - 1 <= MAX_INPUTS and set(types) in ({"bfloat16"}, {"float16"})


def mean(rows: torch.Tensor, count: int, dtype: str) -> memoryview | None:
    """The bytes of the mean of the first `count` numbers in each row, or None to ask for the general way."""
    # Its sum starts from +0, which would turn a frozen -0 into +0.
    if rows[0, :count].view(torch.int16).numpy().min() == -_SIGN:
        return None
    image = rows.view(1, len(rows), -1, LANES).permute(0, 3, 1, 2)
    pooled = torch.nn.functional.avg_pool2d(image, (len(rows), 1))
    bits = pooled.permute(0, 2, 3, 1).reshape(-1)[:count].view(torch.int16).numpy()
    # Its sum is not scaled, and may have overflowed.
    if max(int(bits.max()), int(bits.view(np.uint16).max()) - _SIGN) >= INFINITY_BITS[dtype]:
        return None
    return bits.view(np.uint8).data
