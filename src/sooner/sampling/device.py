"""Sampling and verification beside the logits, on a GPU."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from sooner.backends.gpu import draws as ranking
from sooner.backends.gpu import filters, verify
from sooner.backends.gpu.launch import Launch, running_on
from sooner.backends.memory import upload
from sooner.sampling.sampler import Draw, Logits, Sampler
from sooner.tree import DraftTree

_GUESS_HANDICAP = -3.0
"""A token that the guesser's filters drop may pass the target's, so it stays in the running with the worst noise."""
_WIDE = {"num_warps": 16}


class DeviceSampler(Sampler):
    """Tensors are sampled where they are. Arrays, which hold rows that options have changed, stay on the host.

    Guesses can be made ahead of the host: they stay in `guesses`, where the next pass finds entry i as token -1 - i.
    """

    is_on_device = True

    def __init__(self, guesses: torch.Tensor, threads: int = 1) -> None:
        super().__init__(threads)
        self._device = guesses.device
        self._guesses, self._chances = guesses, torch.zeros_like(guesses, dtype=torch.float32)
        self._unrevealed = 0

    def draw(self, logits: Logits, draws: Sequence[Draw]) -> list[int]:
        if isinstance(logits, np.ndarray) or logits.device != self._device:
            return super().draw(logits, draws)
        with running_on(self._device):
            return self._download(self._draw(logits, self._table(logits, draws)))[0]

    def rank(
        self, logits: Logits, draws: Sequence[Draw], count: int, sharpness: float
    ) -> list[tuple[list[int], list[float]]]:
        if isinstance(logits, np.ndarray) or logits.device != self._device:
            return super().rank(logits, draws, count, sharpness)
        with running_on(self._device):
            tokens = torch.empty(len(draws) * count, dtype=torch.int32, device=self._device)
            probs = torch.empty_like(tokens, dtype=torch.float32)
            self._rank(logits, self._table(logits, draws), count, sharpness, _GUESS_HANDICAP, tokens, probs)
            ids, chances = self._download(tokens, probs)
        rows = [(ids[first : first + count], chances[first : first + count]) for first in range(0, len(ids), count)]
        return [(row, odds) if row[-1] >= 0 else (row[: row.index(-1)], odds[: row.index(-1)]) for row, odds in rows]

    def rank_ahead(self, logits: torch.Tensor, draws: Sequence[Draw], count: int, sharpness: float) -> range:
        """As `rank`, with placeholders for the tokens, draw after draw."""
        placeholders, tokens, probs = self._reserve(len(draws) * count)
        with running_on(self._device):
            self._rank(logits, self._table(logits, draws), count, sharpness, _GUESS_HANDICAP, tokens, probs)
            tokens.clamp_(min=0)
        return placeholders

    def sample_ahead(self, logits: torch.Tensor, draws: Sequence[Draw], width: int) -> tuple[range, torch.Tensor]:
        """A placeholder for each draw's token, and the distributions that they come from, `width` wide."""
        placeholders, tokens, probs = self._reserve(len(draws))
        with running_on(self._device):
            table = self._table(logits, draws, always_cuts=True)
            tokens.copy_(self._draw(logits, table).clamp(min=0))
            proposals = self._distribute(logits, table, width)
            probs.copy_(proposals.gather(1, tokens.long()[:, None]).flatten().nan_to_num())
        return placeholders, proposals

    def reveal(self, extras: Sequence[torch.Tensor] = ()) -> tuple[list[int], list[float], list[float]]:
        """In one transfer: the tokens behind all placeholders, their chances, which are 0 for none, and `extras`."""
        count, self._unrevealed = self._unrevealed, 0
        tokens, chances, *rest = self._download(self._guesses[:count], self._chances[:count], *extras)
        return tokens, chances, [value for values in rest for value in values]

    def forget(self) -> None:
        self._unrevealed = 0

    def walk(self, logits: torch.Tensor, trees: Sequence[DraftTree], draws: Sequence[Draw]) -> list[tuple[int, int]]:
        """Each tree's last accepted node, and the token after it. `draws` has each root's, followed by its nodes'."""
        edges = [edge for tree in trees for edge in ((0, 0), *zip(tree.parents, tree.tokens, strict=True))]
        with running_on(self._device):
            drawn = self._draw(logits, self._table(logits, draws))
            ends = drawn.new_empty(2 * len(trees))
            Launch(
                verify.walk_trees, (len(trees),), self._places(trees), upload(edges, self._device), drawn, ends
            ).run()
            [flat] = self._download(ends)
        return list(zip(flat[::2], flat[1::2], strict=True))

    def reject(
        self, logits: torch.Tensor, chains: Sequence[DraftTree], draws: Sequence[Draw], uniforms: Sequence[float]
    ) -> list[tuple[int, int]]:
        """The same by rejection sampling. At each place, a draw has the key for ending there, and a node its number."""
        tokens = [token for chain in chains for token in (0, *chain.tokens)]
        # Rounded to float32, a number must stay below 1.
        numbers = np.minimum(np.array(uniforms, np.float32), np.float32(1 - 2**-24)).view(np.int32)
        with running_on(self._device):
            table, width = self._table(logits, draws, always_cuts=True), logits.shape[1]
            proposals = torch.stack([chain.proposals[parent] for chain in chains for parent in chain.parents])
            last_logits, accepted = proposals.new_empty((len(chains), width)), table.new_empty(len(chains))
            last_draws = self._table(last_logits, [Draw(row, 1.0) for row in range(len(chains))])
            inputs = (self._places(chains), upload(np.stack([tokens, numbers], axis=1), self._device))
            laws = (self._distribute(logits, table, width), proposals, width)
            results = (last_draws, last_logits, accepted)
            Launch(verify.reject_chains, (len(chains),), *inputs, *laws, table, *results, **_WIDE).run()
            counts, last_tokens = self._download(accepted, self._draw(last_logits, last_draws))
        return [(count - 1, token) for count, token in zip(counts, last_tokens, strict=True)]

    def _reserve(self, count: int) -> tuple[range, torch.Tensor, torch.Tensor]:
        first, end = self._unrevealed, self._unrevealed + count
        if end > len(self._guesses):
            raise ValueError("there are too many guesses in one step; lower max_draft_tokens or max_batch")
        self._unrevealed = end
        return range(-1 - first, -1 - end, -1), self._guesses[first:end], self._chances[first:end]

    def _places(self, trees: Sequence[DraftTree]) -> torch.Tensor:
        sizes = np.array([len(tree) for tree in trees])
        return upload(np.stack([np.cumsum(sizes + 1) - sizes - 1, sizes], axis=1), self._device)

    def _table(self, logits: torch.Tensor, draws: Sequence[Draw], *, always_cuts: bool = False) -> torch.Tensor:
        rows, temperatures, top_ks, top_ps, min_ps, keys = zip(*draws, strict=True)
        height, width = logits.shape
        if not (logits.dtype == torch.float32 and logits.stride(1) == 1 and 0 <= min(rows) <= max(rows) < height):
            raise ValueError("logits must be contiguous rows of float32, with one for each draw")
        if width > ranking.CHUNK.value * ranking.MAX_CHUNKS.value:
            raise ValueError("the vocabulary is too large for the GPU's sampler")
        words = np.zeros((filters.DRAW_FIELDS.value, len(draws)), np.int32)
        floats, heats = words.view(np.float32), np.array(temperatures)
        words[filters.ROW.value], words[filters.TOP_K.value] = rows, np.clip(top_ks, 0, width)
        floats[filters.TEMPERATURE.value] = heats.clip(1e-10, 1e10) * (heats > 0)
        floats[filters.TOP_P.value], floats[filters.MIN_P.value], floats[filters.FLOOR.value] = top_ps, min_ps, -np.inf
        words[[filters.KEY_LOW.value, filters.KEY_HIGH.value]] = np.array(keys, "<u8").view("<i4").reshape(-1, 2).T
        table = upload(words.T, self._device)
        if always_cuts or max(top_ks) > 0 or min(top_ps) < 1 or max(min_ps) > 0:
            Launch(filters.find_cuts, (len(draws),), table, logits, logits.stride(0), width, **_WIDE).run()
        return table

    def _draw(self, logits: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        tokens = table.new_empty(len(table))
        self._rank(logits, table, 1, 1.0, -math.inf, tokens, logits.new_empty(len(table)))
        return tokens

    def _rank(
        self,
        logits: torch.Tensor,
        table: torch.Tensor,
        count: int,
        sharpness: float,
        handicap: float,
        tokens: torch.Tensor,
        probs: torch.Tensor,
    ) -> None:
        grid = (len(table), -(-logits.shape[1] // ranking.CHUNK.value))
        chunks = (logits.new_empty((*grid, count)), table.new_empty((*grid, count)), logits.new_empty(grid))
        rows = (logits, logits.stride(0), logits.shape[1])
        Launch(ranking.rank_chunks, grid, table, *rows, count, float(sharpness), handicap, *chunks, num_warps=8).run()
        Launch(ranking.merge_chunks, grid[:1], *chunks, grid[1], count, float(sharpness), tokens, probs).run()

    def _distribute(self, logits: torch.Tensor, table: torch.Tensor, width: int) -> torch.Tensor:
        probs, rows = logits.new_empty((len(table), width)), (logits, logits.stride(0), logits.shape[1])
        Launch(filters.distribute, (len(table),), table, *rows, probs, width, **_WIDE).run()
        return probs

    def _download(self, *vectors: torch.Tensor) -> list[list]:  # type: ignore[type-arg]
        """Vectors of 32-bit words, in one transfer. Only here does the host wait for the device."""
        words = torch.cat([vector.view(torch.int32) for vector in vectors]).cpu().split([len(one) for one in vectors])
        return [part.view(vector.dtype).tolist() for part, vector in zip(words, vectors, strict=True)]
