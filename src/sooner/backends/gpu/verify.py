"""Verification on the device. A request is (its root's place, its nodes); node i has the place after the root's + i."""

import triton
import triton.language as tl

from sooner.backends.gpu.filters import DRAW_FIELDS, KEY_HIGH, KEY_LOW, RUN, load_float


@triton.jit
def walk_trees(requests: tl.tensor, edges: tl.tensor, drawn: tl.tensor, ends: tl.tensor) -> None:
    """`edges` holds (parent, token) at each place. A walk's end is its last node and the token drawn after it."""
    root, nodes = tl.load(requests + 2 * tl.program_id(0)), tl.load(requests + 2 * tl.program_id(0) + 1)
    last, token = -1, tl.load(drawn + root)
    for node in range(nodes):  # Parents come first.
        place = root + 1 + node
        passes = (tl.load(edges + 2 * place) == last) & (tl.load(edges + 2 * place + 1) == token)
        last, token = tl.where(passes, node, last), tl.where(passes, tl.load(drawn + place), token)
    tl.store(ends + 2 * tl.program_id(0), last)
    tl.store(ends + 2 * tl.program_id(0) + 1, token)


@triton.jit
def _excess(p: tl.tensor, q: tl.tensor, tokens: tl.tensor, vocab_size: tl.tensor, subtracts: tl.tensor) -> tl.tensor:
    is_token = tokens < vocab_size
    excess = tl.load(p + tokens, mask=is_token, other=0.0) - tl.load(q + tokens, mask=is_token & subtracts, other=0.0)
    return tl.where(excess < 0, 0.0, excess)


@triton.jit(do_not_specialize=["vocab_size", "accepted"])
def reject_chains(
    requests: tl.tensor,
    trials: tl.tensor,
    targets: tl.tensor,
    proposals: tl.tensor,
    vocab_size: tl.tensor,
    draws: tl.tensor,
    last_draws: tl.tensor,
    last_logits: tl.tensor,
    accepted: tl.tensor,
) -> None:
    """Accepts each chain's guesses with chance min(1, p / q), and sets up the draw of the token that follows them.

    At each place, `trials` holds the token and the uniform number that decides on it, `targets` the p after it, and
    `draws` the key for a draw there. `proposals` has the q of each guess, with no rows for roots.
    """
    request = tl.program_id(0)
    root, nodes = tl.load(requests + 2 * request), tl.load(requests + 2 * request + 1)
    p, q = targets + root.to(tl.int64) * vocab_size, proposals + (root - request).to(tl.int64) * vocab_size
    passed = 0
    for node in range(nodes):
        trial = trials + 2 * (root + 1 + node)
        cell = node * vocab_size + tl.load(trial)
        passed += ((passed == node) & (load_float(trial + 1) * tl.load(q + cell) < tl.load(p + cell))).to(tl.int32)
    p, q = p + passed * vocab_size, q + passed * vocab_size

    masses = tl.zeros((RUN,), tl.float32)
    for first in range(0, vocab_size, RUN):
        masses += _excess(p, q, first + tl.arange(0, RUN), vocab_size, passed < nodes)
    subtracts = (passed < nodes) & (tl.sum(masses) > 0)  # Nothing is left only if p and q are equal but for rounding.
    for first in range(0, vocab_size, RUN):
        tokens = first + tl.arange(0, RUN)
        logits = tl.log(_excess(p, q, tokens, vocab_size, subtracts))
        tl.store(last_logits + request.to(tl.int64) * vocab_size + tokens, logits, mask=tokens < vocab_size)
    draw, last_draw = draws + (root + passed) * DRAW_FIELDS, last_draws + request * DRAW_FIELDS
    tl.store(last_draw + KEY_LOW, tl.load(draw + KEY_LOW))
    tl.store(last_draw + KEY_HIGH, tl.load(draw + KEY_HIGH))
    tl.store(accepted + request, passed)
