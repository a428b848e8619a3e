"""Prometheus metrics: vLLM's names where it has one, and `sooner:` for the drafters and the planner."""

import time
from collections import Counter as Tally
from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from sooner.drafters.base import DraftContext, Outcome
from sooner.engine.engine import Engine
from sooner.engine.request import Request
from sooner.engine.runner import Observer
from sooner.replies import Stats

_LABELS = ("model_name", "engine")
_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKENS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 50_000)
_ROWS = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512)

_COUNTERS = {
    "prompt_tokens": "Tokens of prompts that were read",
    "generation_tokens": "Tokens written",
    "num_preemptions": "Times that a request gave up its KV pages",
    "prefix_cache_queries": "Prompt tokens looked for in the prefix cache",
    "prefix_cache_hits": "Prompt tokens found there",
    "spec_decode_num_drafts": "Steps of a request that had guesses",
    "spec_decode_num_draft_tokens": "Guesses verified, on all branches",
    "spec_decode_num_verified_tokens": "Guesses verified, on all branches",
    "spec_decode_num_accepted_tokens": "Guesses that became output",
}
_LABELLED_COUNTERS = {
    "vllm:request_success": ("finished_reason", "Requests that ended"),
    "vllm:spec_decode_num_accepted_tokens_per_pos": ("position", "Guesses that became output, by depth from 0"),
    "vllm:spec_decode_num_verified_tokens_per_pos": ("position", "Guesses verified, by depth from 0"),
    "sooner:drafted_tokens": ("drafter", "Guesses verified, by the drafter credited"),
    "sooner:accepted_tokens": ("drafter", "Guesses that became output, by the drafter credited"),
}
_HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": (_SECONDS, "From arrival to the first token"),
    "vllm:inter_token_latency_seconds": (_SECONDS, "Between a request's steps"),
    "vllm:request_time_per_output_token_seconds": (_SECONDS, "A request's mean time per token after the first"),
    "vllm:e2e_request_latency_seconds": (_SECONDS, "From arrival to the end"),
    "vllm:request_queue_time_seconds": (_SECONDS, "From arrival to the first pass"),
    "vllm:request_prefill_time_seconds": (_SECONDS, "From the first pass to the first token"),
    "vllm:request_decode_time_seconds": (_SECONDS, "From the first token to the end"),
    "vllm:request_prompt_tokens": (_TOKENS, "Lengths of prompts"),
    "vllm:request_generation_tokens": (_TOKENS, "Lengths of answers"),
    "vllm:request_max_num_generation_tokens": (_TOKENS, "The length of the longest of the answers to a request"),
    "sooner:step_seconds": (_SECONDS, "Whole steps, drafting included"),
    "sooner:planner_guesses": (_ROWS, "Guesses that the planner kept in a step, over the batch"),
}


class Metrics(Observer):
    """The engine's thread records; any may read `registry`."""

    def __init__(self, engine: Engine, model_name: str) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._labels = labels = (model_name, "0")
        self._counters = {
            name: Counter(f"vllm:{name}", text, _LABELS, registry=registry).labels(*labels)
            for name, text in _COUNTERS.items()
        }
        self._labelled = {
            name: Counter(name, text, (*_LABELS, label), registry=registry)
            for name, (label, text) in _LABELLED_COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(name, text, _LABELS, registry=registry, buckets=buckets).labels(*labels)
            for name, (buckets, text) in _HISTOGRAMS.items()
        }
        scheduler = engine.scheduler
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "vllm:num_requests_running": ("Requests in the batch", lambda: len(scheduler.running)),
            "vllm:num_requests_waiting": ("Requests in the queue", lambda: len(scheduler.waiting)),
            "vllm:kv_cache_usage_perc": ("The share of KV pages held, from 0 to 1", lambda: scheduler.paging.usage),
            "sooner:planner_row_price": (
                "How likely a guess lately had to be to pay",
                lambda: engine.speculator.prices.row,
            ),
        }
        for name, (text, read) in gauges.items():
            Gauge(name, text, _LABELS, registry=registry).labels(*labels).set_function(read)
        self._last_step: dict[DraftContext, float] = {}
        self._unanswered: dict[DraftContext, Stats] = {}

    def record_arrival(self, request: Request) -> None:
        self._unanswered[request.context] = request.stats

    def record_step(self, outcomes: Sequence[Outcome], seconds: float) -> None:
        now = time.perf_counter()
        trees = [outcome.tree for outcome in outcomes if outcome.tree]
        self._counters["generation_tokens"].inc(sum(len(outcome.new_tokens) for outcome in outcomes))
        self._histograms["sooner:step_seconds"].observe(seconds)
        self._histograms["sooner:planner_guesses"].observe(sum(map(len, trees)))
        for outcome in outcomes:
            if (last := self._last_step.get(outcome.context)) is not None:
                self._histograms["vllm:inter_token_latency_seconds"].observe(now - last)
            self._last_step[outcome.context] = now
            if stats := self._unanswered.pop(outcome.context, None):
                self._record_first_token(stats)
        if trees:
            self._record_guesses([outcome for outcome in outcomes if outcome.tree])

    def record_end(self, request: Request) -> None:
        assert request.reply is not None
        stats = request.stats
        self._last_step.pop(request.context, None)
        self._unanswered.pop(request.context, None)
        self._add("vllm:request_success", Tally([request.reply.finish_reason]))
        self._counters["num_preemptions"].inc(stats.preemptions)
        if not stats.output_tokens:
            return
        observed = {
            "e2e_request_latency_seconds": stats.first_token_seconds + stats.decode_seconds,
            "request_queue_time_seconds": stats.queue_seconds,
            "request_prefill_time_seconds": stats.first_token_seconds - stats.queue_seconds,
            "request_decode_time_seconds": stats.decode_seconds,
            "request_prompt_tokens": stats.prompt_tokens,
            "request_generation_tokens": stats.output_tokens,
        }
        if stats.tokens_per_second:
            observed["request_time_per_output_token_seconds"] = 1 / stats.tokens_per_second
        for name, value in observed.items():
            self._histograms[f"vllm:{name}"].observe(value)

    def record_call(self, requests: Sequence[Request]) -> None:
        """Once all the replies of one HTTP request have ended."""
        if longest := max(request.stats.output_tokens for request in requests):
            self._histograms["vllm:request_max_num_generation_tokens"].observe(longest)

    def _record_first_token(self, stats: Stats) -> None:
        self._counters["prompt_tokens"].inc(stats.prompt_tokens)
        self._counters["prefix_cache_queries"].inc(stats.prompt_tokens)
        self._counters["prefix_cache_hits"].inc(stats.cached_tokens)
        self._histograms["vllm:time_to_first_token_seconds"].observe(stats.first_token_seconds)

    def _record_guesses(self, outcomes: Sequence[Outcome]) -> None:
        verified = [
            (depth - 1, source)
            for one in outcomes
            for depth, source in zip(one.tree.depths(), one.tree.sources, strict=True)
        ]
        accepted = [
            (depth, one.tree.sources[node])
            for one in outcomes
            for depth, node in enumerate(one.tree.follow(one.new_tokens))
        ]
        self._counters["spec_decode_num_drafts"].inc(len(outcomes))
        self._counters["spec_decode_num_draft_tokens"].inc(len(verified))
        for kind, by_drafter, guesses in (("verified", "drafted", verified), ("accepted", "accepted", accepted)):
            self._counters[f"spec_decode_num_{kind}_tokens"].inc(len(guesses))
            self._add(f"vllm:spec_decode_num_{kind}_tokens_per_pos", Tally(str(depth) for depth, _ in guesses))
            self._add(f"sooner:{by_drafter}_tokens", Tally(source for _, source in guesses))

    def _add(self, name: str, tally: Tally[str]) -> None:
        for label, count in tally.items():
            self._labelled[name].labels(*self._labels, label).inc(count)
