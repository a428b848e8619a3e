"""The n-gram tables of romsto/Speculative-Decoding's interface, and a drafter over any of them."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch

from sooner.drafters.base import DraftContext, Drafter, Outcome
from sooner.tree import ROOT, DraftTree


class INgramStorage(ABC):
    """Counts which tokens follow a context. Tensors of ids are (batch, length) unless said otherwise."""

    def __init__(self, n: int, vocab_size: int) -> None:
        if n <= 1:
            raise AssertionError(f"n must be at least 2, not {n}")  # the error that callers of this interface expect
        self.n = n
        self.vocab_size = vocab_size

    @abstractmethod
    def initialize(self, input_ids: torch.Tensor) -> None:
        """Add the counts of these texts."""

    @abstractmethod
    def update(self, input_ids: torch.Tensor, next_tokens: torch.Tensor) -> None:
        """Count each of a row's `next_tokens` as a follower of its text."""

    @abstractmethod
    def next_token(self, input_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's most frequent follower, or a random token, and whether one was known."""

    @abstractmethod
    def has_gram(self, ngram: torch.Tensor) -> bool:
        """Whether the last of these ids, in one dimension, was seen after those before it."""

    @abstractmethod
    def reset(self) -> None: ...


class NGramStorage(INgramStorage):
    """Backs off from contexts of n - 1 tokens to those of 2."""

    def __init__(self, n: int, vocab_size: int) -> None:
        super().__init__(n, vocab_size)
        self._context_lengths = range(n - 1, 1, -1)
        self.reset()

    def initialize(self, input_ids: torch.Tensor) -> None:
        for text in input_ids.tolist():
            for end, token in enumerate(text):
                self._count(text[max(end - self.n + 1, 0) : end], [token])

    def update(self, input_ids: torch.Tensor, next_tokens: torch.Tensor) -> None:
        for text, tokens in zip(input_ids[:, 1 - self.n :].tolist(), next_tokens.tolist(), strict=True):
            self._count(text, tokens)

    def next_token(self, input_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = torch.randint(self.vocab_size, (len(input_ids),), generator=self._generator)
        known = torch.zeros(len(input_ids), dtype=torch.bool)
        for row, text in enumerate(input_ids[:, 1 - self.n :].tolist()):
            if context := next((context for context in self._contexts(text) if context in self._leaders), None):
                tokens[row], known[row] = self._leaders[context], True
        return tokens.to(input_ids.device), known.to(input_ids.device)

    def has_gram(self, ngram: torch.Tensor) -> bool:
        ids = ngram.tolist()
        longest = next(self._contexts(ids[:-1]), ())
        return longest in self._counts and ids[-1] in self._counts[longest]

    def reset(self) -> None:
        self._counts: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        self._leaders: dict[tuple[int, ...], int] = {}
        self._generator = torch.Generator().manual_seed(0)

    def _contexts(self, text: list[int]) -> Iterator[tuple[int, ...]]:
        return (tuple(text[-length:]) for length in self._context_lengths if length <= len(text))

    def _count(self, text: list[int], followers: list[int]) -> None:
        for context in self._contexts(text):
            for token in followers:
                counts = self._counts[context]
                counts[token] += 1
                if counts[token] > counts[self._leaders.setdefault(context, token)]:
                    self._leaders[context] = token


class OneLevelNGramStorage(NGramStorage):
    """Uses contexts of exactly n - 1 tokens."""

    def __init__(self, n: int, vocab_size: int) -> None:
        super().__init__(n, vocab_size)
        self._context_lengths = range(n - 1, n)


class StorageDrafter(Drafter):
    name = "ngram"

    def __init__(self, storage: INgramStorage, filler_top_k: int, stop_if_unknown: bool) -> None:
        self._storage = storage
        self._filler_top_k = filler_top_k
        self._stop_if_unknown = stop_if_unknown

    def draft(self, contexts: Sequence[DraftContext]) -> list[DraftTree]:
        return [self._continue(context) for context in contexts]

    def observe(self, outcomes: Sequence[Outcome], logits: torch.Tensor | None) -> None:
        for outcome in outcomes:
            text, tokens = torch.tensor([outcome.context.tokens]), outcome.new_tokens
            for depth, node in enumerate([ROOT, *outcome.tree.follow(tokens[:-1])]):
                before = text[:, : depth - len(tokens)]
                self._storage.update(before, torch.tensor([[tokens[depth]]]))
                if self._filler_top_k > 1 and logits is not None:
                    row = logits[outcome.first_row + 1 + node]
                    self._storage.update(before, row.topk(min(self._filler_top_k, len(row))).indices[None])

    def _continue(self, context: DraftContext) -> DraftTree:
        text = torch.tensor([context.tokens])
        for _ in range(context.max_depth):
            token, known = self._storage.next_token(text)
            if self._stop_if_unknown and not known[0]:
                break
            text = torch.cat([text, token.view(1, 1).to(text)], dim=1)
        return DraftTree.chain(text[0, len(context.tokens) :].tolist())
