"""What a model's `quantization_config` says about its weights. Whatever cannot be honoured is refused by name."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sooner.backends.quantise import GROUP
from sooner.errors import ModelError
from sooner.finding.folder import config_levels
from sooner.finding.lookup import model_name

Settings = Mapping[str, Any]

_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_COMPRESSED_EXTRAS = ("sparsity_config", "transform_config", "moe_sparsity_config")


class Scheme(NamedTuple):
    """One way in which a model's matrices may be stored."""

    bits: int
    rows: int | None = 1
    inputs: int | None = None
    """So many rows and inputs share a scale. None stands for all."""
    is_float: bool = False
    is_symmetric: bool = True


class Quantisation(NamedTuple):
    method: str
    schemes: tuple[Scheme, ...]
    """A matrix has the one that fits its tensors. Modules that the configuration ignores are stored as floats."""
    lowers_zeros: bool = False
    """Whether zero points are stored less one, as in GPTQ's first format."""


class _UnsupportedError(Exception):
    pass


def find_quantisation(config: Settings) -> Any:
    """As it is stored, in a config.json or in its `text_config`."""
    keys = ("quantization", "quantization_config", "compression_config")
    return next((level[key] for level in config_levels(config) for key in keys if level.get(key)), None)


def read_quantisation(folder: Path, config: Settings) -> Quantisation | None:
    if not (stored := find_quantisation(config)):
        return None
    method = stored.get("quant_method") if isinstance(stored, dict) else None
    if str(method).lower() not in _READERS:
        is_mlx = method is None and isinstance(stored, dict) and "group_size" in stored
        raise unsupported(folder, f"is quantised with {'MLX' if is_mlx else method or 'an unnamed method'!s:.60}")
    try:
        return _READERS[str(method).lower()](stored)
    except _UnsupportedError as error:
        raise unsupported(folder, f"is quantised with {method} and {error}") from None


def unsupported(folder: Path, cause: str) -> ModelError:
    return ModelError(
        f"{model_name(folder)} {cause}, which is not supported; "
        "use its GGUF file, or a copy in bfloat16 or float16 with weights=int8"
    )


def _fp8(stored: Settings) -> Quantisation:
    _choice(stored, "fmt", "e4m3")
    _choice(stored, "expert_dtype", "fp8")
    _choice(stored, "scale_fmt", "float", "ue8m0")
    tiles: list[tuple[int | None, int | None]] = [(None, None), (1, None)]
    if stored.get("weight_block_size", ()) is not None:
        tiles.append(_tile({"weight_block_size": [128, 128], **stored}, "weight_block_size"))
    return Quantisation("fp8", tuple(Scheme(8, *tile, is_float=True) for tile in tiles))


def _mxfp4(stored: Settings) -> Quantisation:
    return Quantisation("mxfp4", (Scheme(4, 1, GROUP, is_float=True),))


def _awq(stored: Settings) -> Quantisation:
    for name in ("version", "format", "checkpoint_format"):
        _choice(stored, name, "gemm")
    if str(stored.get("backend")).lower() == "llm-awq":
        raise _UnsupportedError("backend='llm-awq'")
    is_symmetric = not _choice(stored, "zero_point", True, False)
    return Quantisation("awq", (Scheme(_choice(stored, "bits", 4), 1, _group(stored), is_symmetric=is_symmetric),))


def _gptq(stored: Settings) -> Quantisation:
    version = _choice(stored, "checkpoint_format" if "checkpoint_format" in stored else "format", "gptq", "gptq_v2")
    _choice(stored, "pack_dtype", "int32")
    _choice(stored, "is_marlin_format", False)
    overrides = _objects(stored, "dynamic")  # GPTQModel's settings for some of the modules.
    schemes = []
    for own in (stored, *({**stored, **override} for override in overrides)):
        _refuse(own, "rotation", "adapter")
        is_symmetric = _choice(own, "sym", True, False) and all(one.get("sym", True) for one in (stored, *overrides))
        schemes.append(Scheme(_choice(own, "bits", 4, 8), 1, _group(own), is_symmetric=is_symmetric))
    return Quantisation("gptq", tuple(schemes), lowers_zeros=version == "gptq")


def _compressed_tensors(stored: Settings) -> Quantisation:
    _refuse(stored, *_COMPRESSED_EXTRAS)
    # Under any other format the weights are floats, and the scales still have to be applied.
    _choice(stored, "format", *_COMPRESSED_FORMATS, *["dense"] * (not stored.get("config_groups")))
    schemes = []
    for group in _objects(stored, "config_groups"):
        if not isinstance(weights := group.get("weights"), dict):
            continue
        _choice(group, "format", *_COMPRESSED_FORMATS)
        _choice(weights, "dynamic", False)
        is_float = _choice(weights, "type", "int", "float") == "float"
        bits = _choice(weights, "num_bits", 8, *[4] * (not is_float))
        is_symmetric = _choice(weights, "symmetric", True, *[False] * (not is_float))
        implied = "tensor" if (size := weights.get("group_size")) is None else "channel" if size == -1 else "group"
        rows: int | None
        match _choice(weights, "strategy", implied, "tensor", "channel", "group", "block"):
            case "group":
                rows, inputs = 1, _group(weights)
            case "block":
                rows, inputs = _tile(weights, "block_structure")
            case strategy:
                rows, inputs = 1 if strategy == "channel" else None, None
        schemes.append(Scheme(bits, rows, inputs, is_float, is_symmetric))
    return Quantisation("compressed-tensors", tuple(schemes))


_READERS: dict[str, Callable[[Settings], Quantisation]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
}


def _choice(stored: Settings, name: str, *allowed: Any) -> Any:
    """The first is the default."""
    if (value := stored.get(name)) is None:
        return allowed[0]
    if (plain := value.lower() if isinstance(value, str) else value) not in allowed:
        raise _UnsupportedError(f"{name}={value!r:.60}")
    return allowed[allowed.index(plain)]


def _refuse(stored: Settings, *names: str) -> None:
    for name in names:
        # Zeros that are stored like any other weight need nothing.
        is_dense = name == "sparsity_config" and isinstance(stored.get(name), dict)
        if stored.get(name) and not (is_dense and stored[name].get("format") == "dense"):
            raise _UnsupportedError(f"its {name}")


def _objects(stored: Settings, name: str) -> list[Settings]:
    table = stored.get(name) or {}
    if not isinstance(table, dict) or not all(isinstance(one, dict) for one in table.values()):
        raise _UnsupportedError(f"{name}={table!r:.60}")
    return list(table.values())


def _group(stored: Settings) -> int | None:
    size = stored.get("group_size", 128)
    if size != -1 and not _is_span(size):
        raise _UnsupportedError(f"group_size={size!r:.60}")
    return None if size == -1 else int(size)


def _tile(stored: Settings, name: str) -> tuple[int, int]:
    match stored.get(name):
        case [int(rows), inputs] if rows > 0 and _is_span(inputs):
            return rows, inputs
    raise _UnsupportedError(f"{name}={stored.get(name)!r:.60}")


def _is_span(inputs: object) -> bool:
    return isinstance(inputs, int) and inputs > 0 and inputs % GROUP == 0
