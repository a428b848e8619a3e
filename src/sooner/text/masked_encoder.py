"""Encodes masked text, so that what a substitute hides becomes ordinary tokens."""

from collections.abc import Mapping

import tokenizers
from tokenizers import pre_tokenizers

from sooner.text.substitutes import MaskedText


class MaskedEncoder:
    """Runs the model's own pipeline with one more step, which restores the text once added tokens have been found.

    So the spaces around control tokens, and the merges across a restored character, are the tokenizer's own.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._added = dict(sorted(backend.get_added_tokens_decoder().items()))

    def encode(self, masked: MaskedText) -> list[int]:
        pipeline = self._pipeline(masked.originals)
        own_ids = {pipeline.token_to_id(added.content): token for token, added in self._added.items()}
        [encoding] = pipeline.encode_batch([masked.text], add_special_tokens=False)
        ids: list[int] = []
        for place, token in enumerate(encoding.ids):
            if token not in own_ids:
                ids.append(token)
                continue
            span, spelling = encoding.token_to_chars(place), pipeline.id_to_token(token)
            assert span is not None
            assert spelling is not None
            if masked.originals.keys().isdisjoint(masked.text[slice(*span)]):
                ids.append(own_ids[token])
            else:  # Some vocabularies also reach the token by merging its characters.
                ids += [one.id for letter in spelling for one in pipeline.model.tokenize(letter)]
        return ids

    def _pipeline(self, originals: Mapping[str, str]) -> tokenizers.Tokenizer:
        """Shares the vocabulary, so it is cheap to make."""
        backend = self._backend
        pipeline = tokenizers.Tokenizer(backend.model)
        pipeline.normalizer = backend.normalizer
        pipeline.encode_special_tokens = backend.encode_special_tokens
        pipeline.add_tokens(list(self._added.values()))
        restore = _Restore({substitute: self._normalize(original) for substitute, original in originals.items()})
        steps = [pre_tokenizers.PreTokenizer.custom(restore), backend.pre_tokenizer]
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        return pipeline

    def _normalize(self, character: str) -> str:
        if (normalizer := self._backend.normalizer) is None:
            return character
        # Normalisers treat the start of a text apart, so let another character go first.
        return str(normalizer.normalize_str(f"0{character}").removeprefix(normalizer.normalize_str("0")))


class _Restore:
    def __init__(self, originals: Mapping[str, str]) -> None:
        self._originals = originals

    def pre_tokenize(self, pieces: tokenizers.PreTokenizedString) -> None:
        pieces.normalize(self._restore)

    def _restore(self, piece: tokenizers.NormalizedString) -> None:
        for substitute, original in self._originals.items():
            if substitute in piece.normalized:
                piece.replace(substitute, original)
