"""Counter-based noise: a pure function of (seed, stream, position, token id). No generator is ever advanced."""

from enum import IntEnum

import torch

_MASK_32 = 2**32 - 1
_MASK_64 = 2**64 - 1


class Stream(IntEnum):
    """Draws for different purposes are independent of each other."""

    TARGET = 1
    """The model's own tokens. Drafters read it too, to guess what the model will draw."""
    SEED = 2
    """Seeds for requests that bring none, from the engine's."""
    DRAFT = 3
    """Sampled guesses."""
    ACCEPT = 4
    """Whether a guess passes."""
    RESIDUAL = 5
    """The token that replaces a rejected guess."""


def noise_key(seed: int, stream: Stream, *counters: int) -> int:
    """64 bits that stand for one draw over the vocabulary. Each word passes through SplitMix64's mixer."""
    key = 0
    for word in (seed, stream, *counters):
        key = (key + word + 0x9E3779B97F4A7C15) & _MASK_64
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
        key = (key ^ key >> 27) * 0x94D049BB133111EB & _MASK_64
        key ^= key >> 31
    return key


def uniform(key: int) -> float:
    """At least 0 and below 1."""
    return (key >> 11) / 2**53


def noise_bits(key: int, vocab_size: int) -> torch.Tensor:
    """32 random bits for each token, as int64. This is the definition that every kernel must match exactly."""
    tokens = torch.arange(vocab_size, dtype=torch.int64)
    return _scramble(_scramble((tokens * 0x9E3779B9 + (key & _MASK_32)) & _MASK_32) ^ key >> 32)


def gumbel(bits: torch.Tensor) -> torch.Tensor:
    uniform = ((bits.double() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


def _scramble(x: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * 0x85EBCA6B & _MASK_32
    x = (x ^ x >> 13) * 0xC2B2AE35 & _MASK_32
    return x ^ x >> 16
