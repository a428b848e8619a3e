"""Perplexity in each weight format, on the same windows of text: a workload's prompts, end to end."""

import argparse
import math

import harness
import torch
from torch.nn import functional

from sooner import LLM
from sooner.backends.base import Segment
from sooner.cache.pages import pages_for

WINDOW = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("workload")
    parser.add_argument("--categories", nargs="*", default=["summarization", "rag"])
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--weights", nargs="+", default=["auto", "int8"])
    arguments = parser.parse_args()

    conversations = harness.workload(arguments.workload, 2 * arguments.windows, arguments.categories)
    text = "\n\n".join(conversation[-1]["content"] for conversation in conversations)
    perplexities = []
    for weights in arguments.weights:
        with LLM(arguments.model, draft="none", weights=weights, progress=False) as llm:
            tokens, loss = llm.tokenizer.encode(text), 0.0
            for start in range(0, arguments.windows * WINDOW, WINDOW):
                window = tokens[start : start + WINDOW + 1]
                segment = Segment(range(pages_for(WINDOW)), 0, window[:-1], range(-1, WINDOW - 1), WINDOW)
                loss += functional.cross_entropy(llm._engine.model.forward([segment]), torch.tensor(window[1:])).item()
            perplexities.append(math.exp(loss / arguments.windows))
            print(f"{harness.describe(llm)}: {perplexities[-1]:.4f} ({perplexities[-1] / perplexities[0] - 1:+.2%})")


if __name__ == "__main__":
    main()
