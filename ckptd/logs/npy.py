"""A NumPy array of scores, saved again as it grows: one number a row, or a step and a number."""

import io
import math
from collections.abc import Iterator
from tokenize import TokenError

from ckptd.logs.reader import DocumentReader, Head
from ckptd.logs.row import LogRow


def recognise(head: Head) -> DocumentReader | None:
    return Npy(head) if head.data.startswith(b"\x93NUMPY") else None


class Npy(DocumentReader):
    def parse(self, data: bytes) -> Iterator[LogRow]:
        import numpy
        from numpy.lib import format as npy

        file = io.BytesIO(data)
        try:
            # `numpy.load` is avoided, since it allocates whatever size the header claims.
            read_header = (
                npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
            )
            shape, fortran, dtype = read_header(file)
            if dtype.kind not in "fiu" or not shape or shape[1:] not in ((), (1,), (2,)) or shape[0] < 0:
                raise ValueError(f"it holds {dtype} of shape {shape}, not a list of numbers")
            array = numpy.frombuffer(data, dtype, math.prod(shape), file.tell())
        except (ValueError, TypeError, SyntaxError, OverflowError, RecursionError, TokenError) as error:
            self.problem = str(error)
            return
        if shape[1:] != (2,):
            yield from (LogRow({self._name: float(value)}) for value in array)
            return
        pairs = array.reshape(shape, order="F" if fortran else "C")
        if all(float(step).is_integer() for step in pairs[:, 0]):
            yield from (LogRow({self._name: float(value)}, step=float(step)) for step, value in pairs)
        else:
            self.problem = "it has two columns, and the first holds no steps"
