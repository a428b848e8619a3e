"""Has a chat model write varied prompts to train a drafter on, as JSON Lines on standard output.

Given the start of a user's turn, a chat model writes the rest of it, as in Magpie (Xu et al.).
"""

import argparse
import json
import random
from collections.abc import Iterator

from sooner import LLM, SamplingParams

OPENINGS = (
    "Write a|Write a short|Write an email|Write a story about|Write a Python function|Write a program|Implement|"
    "Create a|Draft a|Compose a|Design a|Explain|Explain how|Describe|Describe the|Compare|Discuss|List|Suggest|"
    "Give me|Provide a|Summarize|Rewrite|Translate|Analyze|Find the|Solve|Calculate|Imagine you are|You are a|"
    "What is|What are|What|Who|When did|Why|Why do|How|How do I|How can|How many|Which|Can you|I need|I'm|If|A|In"
)
SUBJECTS = (
    "history|physics|biology|chemistry|medicine|mathematics|arithmetic|logic puzzles|programming|algorithms|databases|"
    "economics|business|law|politics|philosophy|literature|poetry|film|music|art|travel|cooking|sport|education|"
    "psychology|technology|the environment|geography|everyday life"
)
_MARK = "PROMPT_GOES_HERE"


def write_prompts(llm: LLM, seed: int) -> Iterator[str]:
    """Each one once. Those that the model does not bring to an end are dropped."""
    generator, seen = random.Random(seed), set[str]()
    while True:
        openings = generator.choices(OPENINGS.split("|"), k=256)
        starts = [_start_of_turn(llm, generator.choice(SUBJECTS.split("|"))) + opening for opening in openings]
        params = [
            SamplingParams(temperature=0.9, top_p=0.95, max_tokens=48, stop=["\n"], seed=generator.getrandbits(32))
            for _ in openings
        ]
        encoded = [llm.tokenizer.encode(start, add_special_tokens=False) for start in starts]
        for opening, reply in zip(openings, llm.generate(encoded, params), strict=True):
            prompt = (opening + reply.text).strip()
            if reply.finish_reason == "stop" and len(prompt.split()) > 4 and prompt not in seen:
                seen.add(prompt)
                yield prompt


def _start_of_turn(llm: LLM, subject: str) -> str:
    messages = [{"role": "system", "content": f"You help with {subject}."}, {"role": "user", "content": _MARK}]
    return llm.tokenizer.render_chat(messages).partition(_MARK)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with LLM(arguments.model, weights="int8", draft="none") as llm:
        for _, prompt in zip(range(arguments.count), write_prompts(llm, arguments.seed), strict=False):
            print(json.dumps({"messages": [{"role": "user", "content": prompt}]}), flush=True)


if __name__ == "__main__":
    main()
