"""Splits a model's reasoning from its answer, the same way however the text is cut into pieces."""

OPEN, CLOSE = "<think>", "</think>"


def partial_tag(text: str, tag: str) -> int:
    """Where an ending of `text` starts that could go on to be `tag`, with the whitespace before it."""
    cuts = range(max(len(text) - len(tag) + 1, 0), len(text) + 1)
    return len(text[: next(cut for cut in cuts if tag.startswith(text[cut:]))].rstrip())


def is_inside_reasoning(prompt_ending: str) -> bool:
    """Some chat templates open the reasoning themselves."""
    return prompt_ending.rstrip().endswith(OPEN)


class ReasoningSplitter:
    """Only a reply that begins with the tag has reasoning. Whitespace around the tags is dropped."""

    def __init__(self, *, starts_inside: bool = False) -> None:
        self._is_undecided = not starts_inside
        self.is_inside = self._drops_space = starts_inside
        self._held = ""

    def push(self, text: str, *, final: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        text, self._held = self._held + text, ""
        if self._is_undecided:
            start = text.lstrip()
            if start.startswith(OPEN):
                text, self.is_inside, self._drops_space = start.removeprefix(OPEN), True, True
            elif OPEN.startswith(start) and not final:
                self._held = text
                return "", ""
            self._is_undecided = False
        text = self._after_space(text)
        if not self.is_inside:
            return "", text
        reasoning, closing, answer = text.partition(CLOSE)
        if closing:
            self.is_inside, self._drops_space = False, True
            return reasoning.rstrip(), self._after_space(answer)
        certain = len(text) if final else partial_tag(text, CLOSE)
        self._held = text[certain:]
        return text[:certain], ""

    def _after_space(self, text: str) -> str:
        if self._drops_space:
            text = text.lstrip()
            self._drops_space = not text
        return text
