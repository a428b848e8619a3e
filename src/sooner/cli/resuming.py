"""Which of an output file's results still answer their entries."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from sooner.chat.entries import OPTION_KEYS, SAMPLING_KEYS, Entry
from sooner.cli.answers import parsed_field
from sooner.cli.asking import Asking, Question
from sooner.cli.results import FORMAT, Results
from sooner.data.record import make_record
from sooner.data.template import normalise_key

_IGNORED_IN_FORMAT_1 = (OPTION_KEYS - SAMPLING_KEYS) | {"system_prompt"}


class Resumption:
    def __init__(self, results: Results, asking: Asking) -> None:
        self._results, self._asking = results, asking

    def check(self, questions: Iterable[Question]) -> None:
        """That every result belongs to one of these, before anything is added."""
        self._results.check(one.key for one in questions if self._upgraded(one) or self._is_outdated(one))

    def earlier(self, question: Question, labels: dict[str, Any]) -> dict[str, Any] | None:
        """The result that the file has. It is stored again if its format or its entry's `labels` have changed."""
        if (result := self._upgraded(question)) is None:
            self._results.forget(question.key)
        elif ascii(result := result | labels) != ascii(self._results.read(question.key)):
            self._results.add(question.key, result)
        return result

    def _upgraded(self, question: Question) -> dict[str, Any] | None:
        """The stored result in today's format, unless it answers something else or is longer than is now allowed."""
        key, record, entry = question
        if isinstance(entry, str) or (result := self._results.read(key)) is None:
            return None
        request, most = self._asking.digest(record, entry), entry.params.max_tokens
        if "format" not in result and (limits := self._format_1_limits(question, entry, result)):
            result |= {"format": FORMAT, "request": request, "max_tokens": limits[0]}
            result |= parsed_field(entry.params, result["text"], result["finish_reason"])
        is_same = "format" in result and result["request"] == request
        return result if is_same and (most is None or len(result["token_ids"]) <= most) else None

    def _is_outdated(self, question: Question) -> bool:
        """Whether the result was written when some of the entry's keys had no effect. It is then answered again."""
        (number, reply), record, entry = question
        if isinstance(entry, str) or (result := self._results.read(question.key)) is None or "format" in result:
            return False
        known = {key: value for key, value in record.columns.items() if normalise_key(key) not in _IGNORED_IN_FORMAT_1}
        return any(
            isinstance(then, Entry) and then != entry and self._format_1_limits(question, then, result)
            for then in self._asking.entries(make_record("", 0, known), number)[reply - 1 : reply]
        )

    def _format_1_limits(self, question: Question, entry: Entry, result: dict[str, Any]) -> list[int | None]:
        """The `max_tokens` under which the result answers the entry, if any.

        Format 1 does not name it, but it is today's, or the length of some answer that was cut short.
        """
        for limit in (entry.params.max_tokens, *self._results.cut_lengths):
            if self._asking.digest(question.record, entry, limit) == result["request"]:
                return [limit]
        return []


def continued(entry: Entry, earlier: dict[str, Any], max_model_len: int) -> Entry | None:
    """The entry again, if its answer was cut short and now has more room. The same seed makes it begin alike."""
    length, most = len(earlier["token_ids"]), entry.params.max_tokens
    is_raised = most != earlier.get("max_tokens") and (most is None or most > length)
    has_room = len(earlier["prompt_token_ids"]) + length < max_model_len
    if earlier["finish_reason"] == "length" and is_raised and has_room:
        return replace(entry, params=replace(entry.params, seed=earlier.get("seed")))
    return None
