"""Packs cached texts into batches. Their order depends on the seed alone, so a run can resume anywhere."""

import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from sooner.train.cache import Entry, list_entries, read_text

_SHUFFLED_SHARDS = 64


class Batch(NamedTuple):
    """Texts end to end, each without its last token."""

    tokens: torch.Tensor
    next_tokens: torch.Tensor
    positions: torch.Tensor
    texts: torch.Tensor
    """The number of each row's text."""
    features: torch.Tensor
    label_ids: torch.Tensor
    """The distribution after each row's token; zeros within a prompt."""
    label_probs: torch.Tensor
    anchors: torch.Tensor
    """The rows to guess from: tokens of the answers, as the newest committed one."""

    def rows_below(self, depth: int) -> tuple[torch.Tensor, torch.Tensor]:
        """(anchors, depth): the row whose label each guess is held to, and whether the text reaches that far."""
        wanted = self.anchors[:, None] + torch.arange(depth, device=self.anchors.device)
        rows = wanted.clamp(max=len(self.tokens) - 1)
        return rows, (rows == wanted) & (self.texts[rows] == self.texts[self.anchors, None])


def plan_epoch(shards: Sequence[Path], answer_tokens: int, seed: str) -> Iterator[list[Entry]]:
    """Groups of texts with about `answer_tokens` between them. Only a window of the index is in memory."""
    return pack(_shuffle(shards, random.Random(seed)), answer_tokens)


def pack(entries: Iterable[Entry], answer_tokens: int) -> Iterator[list[Entry]]:
    group, size = list[Entry](), 0
    for entry in entries:
        group.append(entry)
        if (size := size + entry.answer_length - 1) >= answer_tokens:
            yield group
            group, size = [], 0
    if group:
        yield group


def count_anchors(entries: Iterable[Entry]) -> int:
    return sum(entry.answer_length - 1 for entry in entries)


def _shuffle(shards: Sequence[Path], generator: random.Random) -> Iterator[Entry]:
    shuffled = generator.sample(shards, len(shards))
    for first in range(0, len(shuffled), _SHUFFLED_SHARDS):
        entries = [entry for shard in shuffled[first : first + _SHUFFLED_SHARDS] for entry in list_entries(shard)]
        yield from generator.sample(entries, len(entries))


def load_batch(entries: Sequence[Entry], most_anchors: int, seed: str, device: torch.device) -> Batch:
    columns, anchors, first = [], list[int](), 0
    for number, text in enumerate(map(read_text, entries)):
        tokens, length = text.tokens.long(), len(text.features)
        labels = [
            torch.nn.functional.pad(rows, (0, 0, text.prompt_length - 1, 0))
            for rows in (text.label_ids.long(), text.label_probs.float())
        ]
        places = (torch.arange(length), torch.full((length,), number))
        columns.append((tokens[:-1], tokens[1:], *places, text.features.float(), *labels))
        anchors += range(first + text.prompt_length, first + length)
        first += length
    chosen = sorted(random.Random(seed).sample(anchors, min(len(anchors), most_anchors)))
    return Batch._make(one.to(device) for one in (*map(torch.cat, zip(*columns, strict=True)), torch.tensor(chosen)))
