"""How a notebook shows a reply."""

import itertools
from collections.abc import Iterable
from html import escape

_TINTS = ("0,158,115", "86,180,233", "204,121,167", "230,159,0", "0,114,178", "213,94,0")
"""They are translucent, to suit light and dark themes."""
_USUAL_DRAFTERS = ("suffix", "recycle", "prediction")
"""These keep their colours from reply to reply."""


def reply_html(written: Iterable[tuple[str, str | None]], summary: str) -> str:
    """`written` has each token's text, and the drafter that guessed it."""
    runs = [(name, "".join(text for text, _ in run)) for name, run in itertools.groupby(written, lambda one: one[1])]
    guessers = [name for name in dict.fromkeys(name for name, _ in runs) if name]
    tints = dict(zip(dict.fromkeys([*_USUAL_DRAFTERS, *guessers]), itertools.cycle(_TINTS)))

    def mark(name: str | None, text: str) -> str:
        if not name:
            return escape(text)
        style = f"background:rgba({tints[name]},.3)"
        return f'<span title="guessed by {escape(name)}" style="{style}">{escape(text)}</span>'

    legend = f"; guessed by {', '.join(mark(name, name) for name in guessers)}" if guessers else ""
    # MathJax leaves a <pre> alone, so dollar signs stay text. HTML drops a line end that directly follows the tag.
    return (
        f'<pre style="white-space:pre-wrap">\n{"".join(itertools.starmap(mark, runs))}</pre>'
        f'<pre style="white-space:pre-wrap;opacity:.7;font-size:smaller">{escape(summary)}{legend}</pre>'
    )
