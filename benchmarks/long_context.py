"""Whether speculation pays when editing a file of 2,000 tokens, and through a conversation of ten turns."""

import argparse
import inspect
import textwrap

import harness

from sooner import SamplingParams
from sooner.bench.comparison import EngineComparison
from sooner.bench.configurations import choose_configurations
from sooner.bench.workload import Task
from sooner.finding.lookup import find_model
from sooner.text.tokenizer import Tokenizer

FILE_TOKENS = 2000
TURNS = (
    "I have a small balcony that faces east. Which vegetables could I grow there?",
    "How deep should the pots be for those?",
    "What soil do you suggest?",
    "How often should I water in July?",
    "The leaves are turning yellow. What could be the cause?",
    "How do I get rid of aphids without chemicals?",
    "Can anything grow there in winter?",
    "Write me a shopping list for all this.",
    "Which of these items could I do without?",
    "Sum up our plan in five points.",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=harness.LARGE)
    parser.add_argument("--weights", default="int8")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_folder(find_model(arguments.model))
    source = inspect.getsource(textwrap)
    file = tokenizer.decode(tokenizer.encode(source[source.index("class TextWrapper") :])[:FILE_TOKENS])
    request = f"```python\n{file}\n```\nRename `width` to `columns` in this file, and write the whole new file."
    workloads = {
        "Editing": Task(1, None, [{"role": "user", "content": request}], SamplingParams(temperature=0, max_tokens=256)),
        "Conversation": Task(
            1, None, [{"role": "user", "content": TURNS[0]}], SamplingParams(temperature=0, max_tokens=64), TURNS[1:]
        ),
    }
    configurations = choose_configurations(["draft=auto:search=false", f"draft={harness.SMALL}"], {}, [1])
    comparison = EngineComparison(arguments.model, {"weights": arguments.weights}, configurations, [], 1)
    for name, task in workloads.items():
        comparison.tasks, comparison.finished = [task], []
        rows = [
            [one.configuration.name, *map(harness.format_speedup, (one.overall.speedup, one.overall.decode_speedup))]
            for one in harness.run(comparison)
        ]
        harness.print_table([name, "Speed-up", "Decoding"], rows)
        samples = comparison.finished[0][-1].samples
        print("Prompt tokens of each turn:", [one.prompt_tokens for one in samples])
        print("Of those, computed:", [one.prompt_tokens - one.cached_tokens for one in samples])


if __name__ == "__main__":
    main()
