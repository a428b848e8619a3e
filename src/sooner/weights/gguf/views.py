"""Where each of transformers' tensors lies in a GGUF file, and what undoes the converter's changes to it."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from sooner.arithmetic import each, log
from sooner.errors import OptionError
from sooner.weights.gguf import rope
from sooner.weights.gguf.architectures import NGRAM_TABLE, Dialect
from sooner.weights.gguf.header import TensorInfo
from sooner.weights.gguf.keys import UnsupportedError
from sooner.weights.gguf.names import Names

Order = Callable[[int], torch.Tensor]
"""For so many rows or columns, where each is stored."""

_MOST_EXPERTS = 4096
_IDLE = re.compile(
    r"(v|a|mm|model\.vision_tower)\..*"  # Ollama keeps these towers in the same file.
    r"|.*\.(k_scale|v_scale|input_scale|nextn\.embed_tokens\.weight|nextn\.shared_head_head\.weight)"
)
_BY_VALUE_HEAD = re.compile(r"linear_attn\.(in_proj_[zab]\.weight|A_log|dt_bias)$")
_BY_CHANNEL = re.compile(r"linear_attn\.(in_proj_qkv|conv1d)\.weight$")
_SHIFTED_NORM = re.compile(r"(?<!linear_attn\.)norm(_embedding|_hidden|_key|_query|_conv)?\.weight$")


class View(NamedTuple):
    source: str
    info: TensorInfo
    """Of its own part of the source."""
    shape: tuple[int, ...]
    rows: Order | None = None
    columns: Order | None = None
    column_run: int = 0
    """How many columns stay together."""
    restore: Callable[[torch.Tensor], torch.Tensor] | None = None
    values: list[int] | None = None
    """Of a tensor that the converter has made into metadata."""

    @property
    def row_bytes(self) -> int:
        return self.info.bytes // math.prod(self.shape[:-1])


def find_views(
    tensors: Mapping[str, TensorInfo], dialect: Dialect, names: Names, settings: Mapping[str, Any]
) -> dict[str, View]:
    views: dict[str, View] = {}
    for source, whole in tensors.items():
        if source in rope.TENSORS or _IDLE.fullmatch(source):
            continue
        if not whole.bytes:
            raise UnsupportedError(f"the tensor {source!r:.80} in {whole.type} and shape {whole.shape}")
        if source.startswith("mtp."):  # Ollama has stored the head as transformers does.
            views[source] = View(source, whole, whole.shape)
            continue
        for name, info in _split(source, whole, tensors, names, settings):
            if name in views:
                raise OptionError(f"{source} repeats {views[name].source}")
            view = View(source, info, info.shape)
            views[name] = view if ".experts." in name else _undo(name, view, dialect, settings)
    return _with_qwen4(views, settings) if "hc_count" in settings else views


def _with_qwen4(views: dict[str, View], settings: Mapping[str, Any]) -> dict[str, View]:
    if both := views.pop("mtp.fc.weight", None):  # The converter joins the two side by side.
        width = both.shape[-1] // 2
        for name, first in (("embedding", 0), ("hidden", width)):
            columns = partial(_from_column, first)
            half = both._replace(shape=(*both.shape[:-1], width), columns=columns, column_run=width)
            views[f"mtp.fc_{name}.weight"] = half
    if table := views.pop(f"{NGRAM_TABLE}.weight", None):
        if "ple_layer_ids" not in settings:
            raise OptionError(f"no layer reads {table.source}")
        module = f"model.layers.{settings['ple_layer_ids'][0] - 1}.ple.ple_embedding"
        views[f"{module}.ngram_embedding.weight"] = table
        for name, values in settings["ngram_hashing"].items():
            views[f"{module}.{name}"] = View(name, table.info._replace(type="I64"), (len(values),), values=values)
    return views


def _split(
    source: str, whole: TensorInfo, tensors: Mapping[str, TensorInfo], names: Names, settings: Mapping[str, Any]
) -> Iterator[tuple[str, TensorInfo]]:
    """Into single experts and single projections."""
    is_stack = "_exps." in source and not source.endswith(".scale")
    if is_stack and not (len(whole.shape) > 1 and whole.shape[0] <= _MOST_EXPERTS):
        raise OptionError(f"{source!r:.80} is no stack of experts")
    height = whole.shape[is_stack]
    parts = _fused_parts(source, height, tensors, settings)
    if min(parts.values()) < 1 or sum(parts.values()) != height:
        raise OptionError(f"{source!r:.80} has shape {whole.shape}, which does not fit its layer")
    translated = {names.translate(part): rows for part, rows in parts.items()}
    offset, row_bytes = whole.offset, whole.bytes // math.prod(whole.shape[: 1 + is_stack])
    for expert in range(whole.shape[0] if is_stack else 1):
        for name, rows in translated.items():
            if name is None:
                raise UnsupportedError(f"the tensor {source!r:.80}")
            shape = (rows, *whole.shape[1 + is_stack :])
            yield name.format(expert), whole._replace(shape=shape, offset=offset, bytes=rows * row_bytes)
            offset += rows * row_bytes


def _fused_parts(
    source: str, height: int, tensors: Mapping[str, TensorInfo], settings: Mapping[str, Any]
) -> dict[str, int]:
    """The tensors that it stands for, with their rows."""
    if not (found := re.fullmatch(r"(blk\.\d+\.)(\w+)(\.weight|\.bias)", source)):
        return {source: height}
    block, module, suffix = found.groups()

    def inputs(module: str) -> int:
        return info.shape[-1] if (info := tensors.get(f"{block}{module}.weight")) else 0

    parts, half = {module: height}, height // 2
    match module:
        case "attn_qkv" if queries := inputs("attn_output") or inputs("attn_out"):
            queries *= 2 if "linear_num_key_heads" in settings else 1  # There, each has a gate.
            parts = {"attn_q": queries} | dict.fromkeys(("attn_k", "attn_v"), (height - queries) // 2)
        case "attn_qkv_gate":
            parts = {"attn_qkv": height - inputs("ssm_out"), "attn_gate": inputs("ssm_out")}
        case "ssm_beta_alpha":
            parts = {"ssm_beta": half, "ssm_alpha": half}
        case "hc_attn_down_inject" | "hc_ffn_down_inject" if streams := settings.get("hc_count"):
            parts = {module.replace("_inject", ""): height - streams, module.replace("_down", ""): streams}
        case "ffn_up" if settings["model_type"] == "phi3":
            parts = {"ffn_gate": half, "ffn_up": half}
        case "ffn_gate_up_exps" if settings["model_type"] != "gpt_oss":  # Ollama's first files interleave these.
            parts = {"ffn_gate_exps": half, "ffn_up_exps": half}
    return {block + part + suffix: rows for part, rows in parts.items()}


def _undo(name: str, view: View, dialect: Dialect, settings: Mapping[str, Any]) -> View:
    if dialect.pairs_neighbours and re.search(r"\.[qk]_proj\.", name):
        return view._replace(rows=partial(_halves_apart, settings["head_dim"]))
    if dialect.adds_one and _SHIFTED_NORM.search(name):
        return view._replace(restore=lambda stored: stored - 1)
    if name.endswith("shared_expert_gate.weight"):
        return view._replace(shape=(1, math.prod(view.shape)))
    if name.endswith(("conv1d.weight", "conv.conv.weight")) and len(view.shape) == 2:
        view = view._replace(shape=(view.shape[0], 1, view.shape[1]))
    if name.endswith("A_log"):
        view = view._replace(restore=lambda stored: each(log, -stored))
    keys, values = settings.get("linear_num_key_heads", 0), settings.get("linear_num_value_heads", 0)
    if keys == values:
        return view
    if _BY_CHANNEL.search(name):
        return view._replace(rows=partial(_grouped, keys, values, 2 * keys * settings["linear_key_head_dim"]))
    if name.endswith("linear_attn.out_proj.weight"):
        return view._replace(columns=partial(_grouped, keys, values, 0), column_run=settings["linear_value_head_dim"])
    return view._replace(rows=partial(_grouped, keys, values, 0)) if _BY_VALUE_HEAD.search(name) else view


def _from_column(first: int, count: int) -> torch.Tensor:
    return torch.arange(first, first + count)


def _halves_apart(head_dim: int, count: int) -> torch.Tensor:
    """Each head is stored as pairs of a dimension and the one half a head further."""
    return torch.arange(count).view(-1, head_dim // 2, 2).transpose(1, 2).flatten()


def _grouped(key_heads: int, value_heads: int, unchanged: int, count: int) -> torch.Tensor:
    """Stored value heads go round the key heads, where transformers has those of each key head together."""
    tiled = torch.arange(unchanged, count).view(value_heads // key_heads, key_heads, -1)
    return torch.cat([torch.arange(unchanged), tiled.transpose(0, 1).flatten()])
