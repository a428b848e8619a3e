"""Presents each quantised matrix as one tensor, under the name that it would have in floats."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from sooner.backends.block_formats import BlockFormat
from sooner.backends.blocks import Rows, dequantised
from sooner.errors import ModelError
from sooner.finding.folder import stated_dtype
from sooner.finding.lookup import model_name
from sooner.weights.checkpoint import FLOAT_TYPES, Checkpoint, safe_kv_type
from sooner.weights.disk_table import StoredRows
from sooner.weights.quantised.config import Quantisation, unsupported
from sooner.weights.quantised.methods import FP8, AwqMatrix, ByteMatrix, GptqMatrix, Mxfp4Matrix, PackedMatrix
from sooner.weights.quantised.stored_matrix import MisfitError, StoredMatrix
from sooner.weights.safetensors_checkpoint import SafetensorsCheckpoint

_PACKED: dict[str, tuple[str, str, type[StoredMatrix]]] = {
    "gptq": (".qweight", ".weight", GptqMatrix),
    "awq": (".qweight", ".weight", AwqMatrix),
    "mxfp4": ("_blocks", "", Mxfp4Matrix),
    "compressed-tensors": (".weight_packed", ".weight", PackedMatrix),
}
"""By method: how the name of the codes ends, how that of the matrix does, and its layout."""
_COMPANION = re.compile(
    r"(.*?)(\.weight)?(_scale|_scale_inv|_zero_point|_g_idx|_shape|_scales|\.(scales|qzeros|g_idx))"
)
_OF_ACTIVATIONS = re.compile(r".*[._](input|output|activation|q|k|v|kv|prob)_(scale|zero_point)")
"""Activations, keys and values are kept more finely than these would round them."""


class QuantisedCheckpoint(Checkpoint):
    def __init__(self, folder: Path, quantisation: Quantisation, config: Mapping[str, Any]) -> None:
        super().__init__(folder)
        self._files = files = self._opened.enter_context(SafetensorsCheckpoint(folder))
        self.stamps = files.stamps
        self._quantisation, self.kv_type = quantisation, _activation_type(config)
        self._codes: dict[str, tuple[str, type[StoredMatrix]]] = {}
        self._matrices: dict[str, StoredMatrix] = {}
        end, plain_end, kind = _PACKED.get(quantisation.method, (None, "", ByteMatrix))
        for name in files.names:
            if end and name.endswith(end):
                self._codes[name.removesuffix(end) + plain_end] = (name, kind)
            elif not _COMPANION.fullmatch(name) and files.stored_type(name) in (FP8, "I8"):
                self._codes[name] = (name, ByteMatrix)
        owners = {re.sub(r"(\.shard_\d+)?\.weight$", "", name) for name in self._codes}
        hidden = {codes for codes, _ in self._codes.values()}
        hidden.update(name for name in files.names if (found := _COMPANION.fullmatch(name)) and found[1] in owners)
        kept = (name for name in files.names if name not in hidden and not _OF_ACTIVATIONS.fullmatch(name))
        self._names, self.is_quantised = dict.fromkeys([*kept, *self._codes]), bool(self._codes)

    @property
    def names(self) -> Collection[str]:
        return self._names.keys()

    def stored_type(self, name: str) -> str:
        return self._files.stored_type(self._codes[name][0] if name in self._codes else name)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._codes:
            return self._files.shape(name)
        with self._matrix(name) as matrix:
            return matrix.shape

    def dtype(self, name: str) -> torch.dtype | BlockFormat:
        if name not in self._codes:
            return self._files.dtype(name)
        with self._matrix(name) as matrix:
            return matrix.format

    def fingerprint(self) -> str:
        return self._files.fingerprint()

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name not in self._codes:
            return self._files.read(name, shape)
        runs = self.read_runs(name, shape, range(math.prod(shape[:-1])))
        return torch.cat([*map(dequantised, runs)]).view(shape)

    def read_runs(self, name: str, shape: tuple[int, ...], rows: range) -> Iterator[Rows]:
        if name not in self._codes:
            yield from self._files.read_runs(name, shape, rows)
            return
        self._check_shape(name, shape)
        with self._matrix(name) as matrix:
            yield from matrix.runs(rows)

    def locate_rows(self, name: str) -> StoredRows:
        if name not in self._codes:
            return self._files.locate_rows(name)
        with self._matrix(name) as matrix:
            if self.stored_type(name) != FP8 or (scale := self._files.read_shared(matrix.scales)).numel() > 1:
                raise unsupported(self.folder, f"has the table {name} in another form than FP8 with one scale")
            if scale.itemsize == 1:
                raise MisfitError(f"{matrix.scales} is no float")
        rows, factor = self._files.locate_bytes(name), float(scale)
        return rows._replace(decode=lambda run: run.view(torch.float8_e4m3fn).float() * factor)

    def _check_type(self, name: str) -> None:
        if name not in self._codes:
            super()._check_type(name)

    @contextmanager
    def _matrix(self, name: str) -> Iterator[StoredMatrix]:
        try:
            if name not in self._matrices:
                codes, kind = self._codes[name]
                self._matrices[name] = kind(self._files, codes, self._quantisation)
            yield self._matrices[name]
        except (MisfitError, ValueError) as error:
            raise ModelError(
                f"{name} in {model_name(self.folder)} does not match its quantization_config ({error}); "
                "download it again, or use another quantisation of the model"
            ) from None


def _activation_type(config: Mapping[str, Any]) -> torch.dtype:
    """The one that the model was quantised in."""
    named = f"torch.{stated_dtype(config)}"
    return safe_kv_type(next((one for one in FLOAT_TYPES.values() if str(one) == named), torch.bfloat16), config)
