"""What `sooner check` prints about guesses, and what it concludes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sooner.cli import terminal

if TYPE_CHECKING:
    from sooner.bench.check import Acceptance

SHOWN_DEPTHS = 8
FEWEST_GUESSES = 10
"""A drafter with fewer is not judged by them."""


def acceptance_table(names: Sequence[str], acceptance: "Acceptance") -> str:
    if not acceptance.offered:
        return ""

    def cell(name: str, depth: int) -> str:
        count = acceptance.offered[name, depth]
        return f"{acceptance.rate(name, depth):.0%} of {count}" if count else "-"

    depths = range(1, min(max(depth for _, depth in acceptance.offered), SHOWN_DEPTHS) + 1)
    active = [name for name in names if any(acceptance.offered[name, depth] for depth in depths)]
    rows = [[name, *(cell(name, depth) for depth in depths)] for name in active]
    # Each request would have to bring its own prediction, so that drafter's silence says nothing.
    idle = [name for name in names if name not in active and name != "prediction"]
    return (
        "\nHow often each drafter was right about the next token, the one after it, and so on:\n"
        + terminal.table(["tokens ahead", *map(str, depths)], rows)
        + f"No guess came from {' or '.join(idle)} that another drafter did not make too.\n" * bool(idle)
    )


def judge_text(*, is_same: bool, has_guessed: bool, keeps_text: bool, is_batch_invariant: bool) -> str:
    if is_same and not has_guessed:
        return (
            "The text was the same, but nothing was guessed, so speculation was not tested. "
            "Name a drafter with --draft, or raise --max-tokens."
        )
    if not keeps_text:
        happened = "The text happened to be the same" if is_same else "The text differs"
        return f"{happened}. Only the default verifier promises the same text; drop --verifier to have it."
    if not is_batch_invariant:
        happened = "The text was the same this time" if is_same else "The text differs"
        return (
            f"{happened}. This model is not running on Sooner's own kernels, so rounding varies with the guesses and "
            "the batch, and can change a close choice of token."
        )
    if is_same:
        return "Speculation leaves the text as it is."
    return "The text differs, which must not happen. Please report it with this output, and use --draft none meanwhile."


def judge_guesses(names: Sequence[str], acceptance: "Acceptance") -> str:
    judged = [name for name in names if acceptance.offered[name, 1] >= FEWEST_GUESSES]
    best = max(judged, key=lambda name: acceptance.accepted[name, 1], default=None)
    if best is None:
        return "There were too few guesses to judge the drafters; raise --max-tokens, or give prompts with --input."
    if not acceptance.accepted[best, 1]:
        return "No drafter guessed a next token right, so they will not speed up such prompts."
    return (
        f"The most right guesses came from {best}, which had the next token in {acceptance.rate(best):.0%} of its "
        "tries. `sooner bench` measures whether that makes answers faster."
    )
