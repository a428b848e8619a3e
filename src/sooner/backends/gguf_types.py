"""The layout that each of GGUF's quantised types takes."""

import torch

from sooner.backends.block_formats import EXPONENT, BlockFormat, Plane

_HALF_16, _HALF_32, _HALF_256 = (Plane(torch.float16, span) for span in (16, 32, 256))
_BYTE_16, _BYTE_32 = (Plane(torch.int8, span) for span in (16, 32))
_FLOAT_256 = Plane(torch.float32, 256)  # A fraction of a float16 may be too small for one.
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ1 = (-9, -1, 7, 0, -7, 1, 9, 0)


def _signed(*magnitudes: int) -> tuple[int, ...]:
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


_E2M1, _IQ2 = _signed(0, 1, 2, 3, 4, 6, 8, 12), _signed(8, 25, 43, 0)

_FORMATS = (
    BlockFormat("Q8_0", "bits8", _HALF_32),
    BlockFormat("Q4_0", "bits4", _HALF_32),
    BlockFormat("Q4_1", "bits4", _HALF_32, minimums=_HALF_32),
    BlockFormat("Q5_0", "bits5", _HALF_32),
    BlockFormat("Q5_1", "bits5", _HALF_32, minimums=_HALF_32),
    BlockFormat("Q4_K", "bits4", _HALF_256, _BYTE_32, _HALF_256, _BYTE_32),
    BlockFormat("Q5_K", "bits5", _HALF_256, _BYTE_32, _HALF_256, _BYTE_32),
    BlockFormat("Q6_K", "bits6", _HALF_256, _BYTE_16),
    BlockFormat("IQ4_NL", "table4", _HALF_32, table=_IQ4),
    BlockFormat("IQ4_XS", "table4", _HALF_256, _BYTE_32, table=_IQ4),
    BlockFormat("MXFP4", "table4", Plane(EXPONENT, 32), table=_E2M1),
    BlockFormat("NVFP4", "small4", _HALF_16, table=_E2M1),
    BlockFormat("Q2_K", "small2", _HALF_256, _BYTE_16, _HALF_256, _BYTE_16, table=(0, 1, 2, 3)),
    BlockFormat("Q3_K", "small3", _HALF_256, _BYTE_16, table=tuple(range(-4, 4))),
    BlockFormat("IQ3_S", "table4", _HALF_256, _BYTE_32, table=_signed(*range(1, 16, 2))),
    BlockFormat("IQ3_XXS", "table4", _FLOAT_256, _BYTE_32, table=_signed(4, 12, 20, 28, 36, 44, 52, 62)),
    BlockFormat("IQ2_S", "small3", _FLOAT_256, _BYTE_16, table=_IQ2),
    BlockFormat("IQ2_XS", "small3", _FLOAT_256, _BYTE_16, table=_IQ2),
    BlockFormat("IQ2_XXS", "small3", _FLOAT_256, _BYTE_32, table=_IQ2),
    BlockFormat("IQ1_M", "small3", _FLOAT_256, _BYTE_16, table=_IQ1),
    BlockFormat("IQ1_S", "small3", _FLOAT_256, _BYTE_32, table=_IQ1),
    BlockFormat("TQ2_0", "small2", _HALF_256, table=(-1, 0, 1, 2)),
    BlockFormat("TQ1_0", "small2", _HALF_256, table=(-1, 0, 1, 2)),
)
GGUF_FORMATS = {format.name: format for format in _FORMATS}
