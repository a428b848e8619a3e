"""The counts that close a response."""

import time
from collections.abc import Sequence
from itertools import zip_longest

from sooner.replies import tokens_per_step
from sooner.server.outputs import Output
from sooner.server.scores import Json


def usage(outputs: Sequence[Output], samples: int) -> Json:
    """Each prompt counts once, though it has `samples` replies."""
    stats = [output.request.stats for output in outputs]
    prompt, written = sum(one.prompt_tokens for one in stats[::samples]), sum(one.tokens_sent for one in outputs)
    predicted = sum(one.accepted_by.get("prediction", 0) for one in stats)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": written,
        "total_tokens": prompt + written,
        "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in stats[::samples])},
        "completion_tokens_details": {
            "reasoning_tokens": sum(output.reasoning_tokens for output in outputs),
            "accepted_prediction_tokens": predicted,
            "rejected_prediction_tokens": sum(one.drafted_by.get("prediction", 0) for one in stats) - predicted,
        },
    }


def speculation(outputs: Sequence[Output]) -> Json:
    """vLLM's per-request figures, and Sooner's own. The outputs must have ended."""
    stats = [output.request.stats for output in outputs]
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


def prompt_progress(outputs: Sequence[Output]) -> Json:
    """llama.cpp's figures, while the engine may still be reading."""
    requests = [output.request for output in outputs]
    return {
        "total": sum(one.prompt_length for one in requests),
        "cache": sum(one.stats.cached_tokens for one in requests),
        "processed": sum(one.prompt_length if one.stats.output_tokens else one.computed for one in requests),
        "time_ms": round(1000 * (time.perf_counter() - requests[0].arrival)),
    }
