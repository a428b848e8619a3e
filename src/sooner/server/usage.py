"""The counts that close a response."""

from collections.abc import Sequence
from itertools import zip_longest

from sooner.replies import tokens_per_step
from sooner.server.choices import Choice
from sooner.server.scores import Json


def usage(choices: Sequence[Choice], samples: int) -> Json:
    """Each prompt counts once, though it has `samples` choices."""
    stats = [choice.request.stats for choice in choices]
    prompt, written = sum(one.prompt_tokens for one in stats[::samples]), sum(one.tokens_sent for one in choices)
    predicted = sum(one.accepted_by.get("prediction", 0) for one in stats)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": written,
        "total_tokens": prompt + written,
        "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in stats[::samples])},
        "completion_tokens_details": {
            "reasoning_tokens": sum(choice.reasoning_tokens for choice in choices),
            "accepted_prediction_tokens": predicted,
            "rejected_prediction_tokens": sum(one.drafted_by.get("prediction", 0) for one in stats) - predicted,
        },
    }


def speculation(choices: Sequence[Choice]) -> Json:
    """vLLM's per-request figures, and Sooner's own. The choices must have ended."""
    stats = [choice.request.stats for choice in choices]
    histogram = [sum(counts) for counts in zip_longest(*(one.acceptance_histogram for one in stats), fillvalue=0)]
    drafted, accepted = sum(one.drafted_tokens for one in stats), sum(one.accepted_tokens for one in stats)
    seconds = max(one.decode_seconds for one in stats)
    decoded = sum(one.output_tokens - 1 for one in stats)
    return {
        "speculative_decoding": {
            "mean_acceptance_length": 1 + accepted / max(sum(histogram), 1),
            "draft_acceptance_rate": accepted / max(drafted, 1),
            "acceptance_histogram": histogram,
            "num_spec_steps": sum(histogram),
            "num_draft_tokens": drafted,
            "num_accepted_draft_tokens": accepted,
            "accepted_by": {
                name: sum(one.accepted_by.get(name, 0) for one in stats) for one in stats for name in one.drafted_by
            },
            "tokens_per_step": tokens_per_step(stats),
            "tokens_per_second": decoded / seconds if seconds else 0.0,
        }
    }
