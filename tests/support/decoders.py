"""Loading a decoder without an engine, and feeding it chains and trees."""

import torch

from sooner.backends.base import Segment
from sooner.backends.cpu import CpuBackend
from sooner.cache.paging import StateUse
from sooner.models.architecture import Architecture
from sooner.models.decoder import Decoder
from sooner.models.layout import DecoderLayout
from sooner.weights.opening import open_checkpoint


def load_decoder(folder, weights="auto", *, backend=None, threads=1, pages=64, kv_cache_dtype="auto"):
    with open_checkpoint(folder) as checkpoint:
        layout = DecoderLayout(Architecture.from_folder(folder), checkpoint, weights, kv_cache_dtype=kv_cache_dtype)
        decoder = Decoder(layout, backend or CpuBackend(threads))
    decoder.allocate(pages)
    decoder.allocate_states(4)
    return decoder


def chain(pages, tokens, start=0, *, is_long=False):
    segment = Segment.chain(pages, start, tokens, len(tokens))
    return segment._replace(is_long=is_long, state=StateUse(0, len(tokens)))


def chain_logits(model, tokens, pages=range(32), chunk=None):
    """A row for each token of a text, which is fed `chunk` tokens at a time."""
    chunk = chunk or len(tokens)
    logits = None
    for start in range(0, len(tokens), chunk):
        rows = model.forward(
            [chain(pages, tokens[start : start + chunk], start, is_long=len(tokens) > model.short_length)]
        )
        if logits is None:
            logits = rows.new_empty(len(tokens), rows.shape[1])
        logits[start : start + chunk] = rows
    return logits


def random_tokens(rng, count):
    return [rng.randrange(256) for _ in range(count)]


def random_parents(rng, count):
    """A tree with both long branches and many siblings."""
    return [rng.randrange(max(node - 3, -1) if rng.random() < 0.8 else -1, node) for node in range(count)]


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def relative_error(actual, expected):
    """Of the worst row."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
