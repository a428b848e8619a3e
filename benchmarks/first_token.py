"""Seconds from starting Python to the first token of a cached model, against transformers."""

import argparse
import statistics
import subprocess
import sys
import time

import harness

QUESTION = "[{'role': 'user', 'content': 'Why is the sky blue?'}]"
OURS = """
from sooner import LLM, SamplingParams
llm = LLM({model!r}, weights={weights!r})
print(llm.chat({question}, SamplingParams(temperature=0, max_tokens=1))[0].text, flush=True)
"""
THEIRS = """
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained({model!r}), AutoModelForCausalLM.from_pretrained({model!r})
inputs = tokenizer.apply_chat_template({question}, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1]), flush=True)
"""


def seconds_to_output(program: str) -> float:
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        if not process.stdout.readline():
            raise SystemExit(f"this failed:{program}")
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=harness.LARGE)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    programs = {"transformers": THEIRS.format(model=arguments.model, question=QUESTION)}
    for weights in ("auto", "int8", "int4"):
        programs[f"Sooner, {weights}"] = OURS.format(model=arguments.model, question=QUESTION, weights=weights)
    rounds = [[seconds_to_output(program) for program in programs.values()] for _ in range(arguments.rounds)]
    for name, times in zip(programs, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.1f} s [{min(times):.1f}, {max(times):.1f}]")


if __name__ == "__main__":
    main()
