"""Decoding speed of any settings against plain decoding, from a cold start.

Every arm is an engine of its own. They take turns step by step, always the one that is furthest behind, so that all
write the same text at the same moment and the machine's changes of speed hit them alike. Steps that hold no decoding
request are prefill, and are not counted; drafting, catching up and indexing are.

    speedup.py MODEL WORKLOAD --arm "draft=auto" --arm "draft=ngram draft_tokens=8" --concurrency 8

WORKLOAD is a file of prompts, or `stories`. `draft=useless` is the 135M model with its vocabulary shuffled.
"""

import argparse
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import harness
import numpy as np
import safetensors.torch
import torch

from sooner import LLM, SamplingParams
from sooner.engine.request import Request
from sooner.models.folder import find_model


class Arm:
    def __init__(self, name: str, llm: LLM, token_limit: int | None = None) -> None:
        self.name, self.llm, self.engine, self.token_limit = name, llm, llm._engine, token_limit
        self.requests: list[Request] = []
        self.blocks: list[tuple[float, float]] = []  # (tokens, seconds)
        self._wave: list[Request] = []

    def start_wave(self, prompts: list[list[int]], params: SamplingParams) -> None:
        params = replace(params, max_tokens=self.token_limit or params.max_tokens)
        seeds = range(len(self.requests), len(self.requests) + len(prompts))
        self._wave = [
            self.engine.prepare(prompt, replace(params, seed=seed)) for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        self.requests += self._wave
        self._curve = [(0, 0.0)]
        for request in self._wave:
            self.engine.add(request)

    def progress(self) -> float:
        return self._curve[-1][0] / self._wave[0].params.max_tokens

    def step(self) -> None:
        started = time.perf_counter()
        self.engine.step()
        seconds = time.perf_counter() - started
        if tokens := sum(max(request.stats.output_tokens - 1, 0) for request in self._wave):
            self._curve.append((tokens, self._curve[-1][1] + seconds))

    def end_wave(self, blocks: int) -> None:
        tokens, seconds = np.array(self._curve).T
        edges = np.interp(np.linspace(0, tokens[-1], blocks + 1), tokens, seconds)
        self.blocks += [(tokens[-1] / blocks, duration) for duration in np.diff(edges)]

    @property
    def speed(self) -> float:
        tokens, seconds = np.sum(self.blocks, axis=0)
        return tokens / seconds

    def ratios_to(self, other: "Arm") -> list[float]:
        pairs = zip(self.blocks, other.blocks, strict=True)
        return [ours[0] / ours[1] * theirs[1] / theirs[0] for ours, theirs in pairs if ours[0] and theirs[0]]


def write_useless_model(folder: Path) -> None:
    shutil.copytree(find_model(harness.SMALL), folder, dirs_exist_ok=True)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    table = weights["model.embed_tokens.weight"]
    weights["model.embed_tokens.weight"] = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))]
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def load_arms(arguments: argparse.Namespace) -> list[Arm]:
    harness.share_weights()
    common = {
        "weights": arguments.weights,
        "max_batch": arguments.concurrency,
        "max_model_len": 2048,
        "progress": False,
    }
    arms = [Arm("plain", LLM(arguments.model, draft="none", **common), arguments.plain_tokens)]
    with tempfile.TemporaryDirectory() as scratch:
        useless = Path(scratch) / "useless"
        if any("draft=useless" in arm for arm in arguments.arm):
            write_useless_model(useless)
        for arm in arguments.arm:
            options = harness.parse_arm(
                arm.replace("draft=useless", f"draft={useless}").replace("=135M", f"={harness.SMALL}")
            )
            arms.append(Arm(arm, LLM(arguments.model, **common | options)))
    return arms


def report(arms: list[Arm]) -> None:
    plain = arms[0]
    print("| Arm | Tokens/s | Speed-up | Paired median [95%] | Tokens/step | Drafted/step | Same text |")
    print("|---|---|---|---|---|---|---|")
    for arm in arms:
        stats = [request.stats for request in arm.requests]
        steps = sum(one.steps for one in stats)
        is_same = all(
            ours.tokens[: len(theirs.tokens)] == theirs.tokens
            for ours, theirs in zip(arm.requests, plain.requests, strict=True)
        )
        print(
            f"| {arm.name} | {arm.speed:.1f} | {arm.speed / plain.speed:.3f} "
            f"| {harness.median_with_interval(arm.ratios_to(plain))} "
            f"| {sum(one.output_tokens - 1 for one in stats) / steps:.2f} "
            f"| {sum(one.drafted_tokens for one in stats) / steps:.1f} | {'yes' if is_same else 'NO'} |"
        )
    for arm in arms[1:]:
        if fixed := [other for other in arms if other.name.startswith(f"{arm.name} draft_tokens=")]:
            best = max([plain, *fixed], key=lambda other: other.speed)
            print(
                f"{arm.name} against its best fixed size ({best.name.removeprefix(arm.name).strip()}): "
                f"{arm.speed / best.speed:.3f}, paired median {harness.median_with_interval(arm.ratios_to(best))}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("workload")
    parser.add_argument("--arm", action="append", required=True, help="options of LLM; `135M` names that model")
    parser.add_argument("--categories", nargs="*", default=[], help="`chat` stands for Spec-Bench's eight")
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument(
        "--plain-tokens", type=int, help="end plain answers sooner: quicker, and slightly in their favour"
    )
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--blocks", type=int, default=1, help="paired samples from each wave of requests")
    arguments = parser.parse_args()

    arms = load_arms(arguments)
    conversations = harness.workload(arguments.workload, arguments.count, arguments.categories)
    prompts = [arms[0].llm.tokenizer.encode_chat(conversation) for conversation in conversations]
    params = SamplingParams(temperature=arguments.temperature, max_tokens=arguments.max_tokens)
    for first in range(0, len(prompts), arguments.concurrency):
        for arm in arms:
            arm.start_wave(prompts[first : first + arguments.concurrency], params)
        while busy := [arm for arm in arms if not arm.engine.is_idle]:
            min(busy, key=Arm.progress).step()
        for arm in arms:
            arm.end_wave(arguments.blocks)
    print(f"{harness.describe(arms[0].llm)}; {len(prompts)} prompts, {arguments.concurrency} at a time")
    report(arms)


if __name__ == "__main__":
    main()
