"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's layers on several residual streams, with sparse attention.

Some layers of the mixtures of experts also take rows from a table of n-grams.
"""

from dataclasses import replace

from sooner.backends.base import SIGMOID, SILU
from sooner.checks import check_integer
from sooner.errors import OptionError
from sooner.layers.builder import Builder
from sooner.layers.delta_net import DeltaNet
from sooner.layers.mtp import StreamsMtpHead
from sooner.layers.ngrams import NgramInput
from sooner.layers.residual import Branch, Step
from sooner.layers.sparse_attention import IndexShape, SparseAttention
from sooner.layers.streams import StreamResidual, Streams
from sooner.models.config import FULL, Config
from sooner.models.families import qwen3_5
from sooner.models.families.qwen3_5 import LINEAR, feed_forward, layer_kind
from sooner.models.registry import Family, Settings
from sooner.models.transformer import Transformer
from sooner.weights.wanted import WantedNgrams

_SPARSE = ("indexed_attention", "qwen_sparse_attention")
_STREAMS = {"partial_rotary_factor": 1.0, "hc_count": 4, "hc_lowrank": 320}
_INDEX = {"indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
DENSE = qwen3_5.DENSE | _STREAMS | _INDEX | {"indexer_n_heads": 16}
DENSE |= {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
FLASH = qwen3_5.MOE | _STREAMS | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
FLASH |= {"ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8}
MOE = FLASH | _INDEX | {"indexer_n_heads": 4}

_TINY = {"hc_lowrank": 24, "indexer_n_heads": 12, "indexer_kv_heads": 1, "indexer_head_dim": 40, "indexer_budget": 24}
_TINY |= {"indexer_compress_ratio": 4}
_TABLE = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 300, "split_ngram_parts": 4}
_EXPERTS = {**qwen3_5.MOE_SAMPLES["experts"], **_TINY, **_TABLE, "shared_expert_intermediate_size": 48}
SAMPLES: dict[str, Settings] = {"dense": {**qwen3_5.SAMPLES["dense"], **_TINY, "partial_rotary_factor": 0.25}}
_OTHERWISE: Settings = {"hc_count": 3, "indexer_compress_ratio": 3, "output_gate_type": "sigmoid", "ngram_size": 4}
_FLASH = {**_EXPERTS, **_OTHERWISE, "ple_embed_dim": 48, "norm_topk_prob": False}


@Family("Qwen4", "qwen4_text", DENSE, wrappers=("qwen4",), samples=SAMPLES)
@Family("Qwen4 MoE", "qwen4_moe_text", MOE, wrappers=("qwen4_moe",), samples={"experts": _EXPERTS})
@Family("Qwen3.8-Flash-Next", "qwen4_exp_text", FLASH, wrappers=("qwen4_exp",), samples={"experts": _FLASH})
def build(c: Config, b: Builder) -> Transformer:
    if isinstance(kinds := c.get("layer_types"), list):
        c = c.replace(layer_types=[FULL if kind in _SPARSE else kind for kind in kinds])
    streams = Streams(check_integer("hc_count", c.get("hc_count"), 2, 64), c.size("hc_lowrank"))
    with_table = c.get("ple_layer_ids") or []
    if not isinstance(with_table, list):
        raise OptionError("ple_layer_ids must be a list")
    with_table = [check_integer("each of ple_layer_ids", number, 1, c.num_layers) - 1 for number in with_table]

    def block(c: Config, b: Builder, kind: str) -> list[Step]:
        mlp = feed_forward(c, b / "mlp", renormalises=c.flag("norm_topk_prob"))
        return [
            StreamResidual(b / "attn_hyper_connection", streams, _mixer(c, b, kind)),
            StreamResidual(b / "mlp_hyper_connection", streams, mlp),
        ]

    def layer(c: Config, b: Builder, index: int) -> list[Step]:
        steps = block(c, b, layer_kind(c, index))
        if index in with_table:
            taps = check_integer("ple_conv_kernel_size", c.get("ple_conv_kernel_size"), 2, 8)
            steps.insert(0, NgramInput(b / "ple", _table(c), streams.streams, taps))
        return steps

    def mtp(b: Builder) -> StreamsMtpHead:
        b = replace(b, norm_offset=1) / "mtp"
        return StreamsMtpHead(b, streams, block(c, b / "layers.0", FULL))

    return Transformer(c, replace(b, norm_offset=1), layer, mtp=mtp, streams=streams)


def _mixer(c: Config, b: Builder, kind: str) -> Branch:
    if kind == LINEAR:
        c.refuse("output_gate_type", unless=(None, "silu", "sigmoid"))
        gate = SIGMOID if c.get("output_gate_type") == "sigmoid" else SILU
        return DeltaNet(b / "linear_attn", c.delta_shape(), c.taps("linear_conv_kernel_dim"), gate)
    c.refuse("indexer_kv_heads", unless=(1,))
    heads, size = (c.size(name, at_most=4096) for name in ("indexer_n_heads", "indexer_head_dim"))
    groups, left = divmod(c.size("indexer_budget"), group_tokens := c.size("indexer_compress_ratio"))
    rope = c.rope(may_be_partial=True)
    if left or size % 2 or size < 2 * len(rope.inverse_frequencies):
        raise OptionError("indexer_budget must be whole groups, and indexer_head_dim even and as wide as RoPE")
    index = IndexShape(heads, size, group_tokens, groups)
    return SparseAttention(
        b / "self_attn", c.heads, rope, index, bias=c.flag("attention_bias"), qk_norm=True, gated=True
    )


def _table(c: Config) -> WantedNgrams:
    longest, heads = check_integer("ngram_size", c.get("ngram_size"), 2, 8), c.size("heads_per_ngram")
    if (width := c.size("ple_embed_dim", c.hidden_size)) % (heads * (longest - 1)):
        raise OptionError("the n-grams' heads must divide ple_embed_dim")
    ends = c.get("eos_token_id")
    boundary = check_integer("eos_token_id", ends[0] if isinstance(ends, list) and ends else ends, 0, c.vocab_size - 1)
    return WantedNgrams("ple_embedding", longest, heads, width, boundary)
