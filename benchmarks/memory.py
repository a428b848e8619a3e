"""Peak resident memory of loading a model and answering, against 1.1 x weights + KV pages in use + 0.5 GB."""

import argparse
import resource
import sys

import harness

from sooner import SamplingParams
from sooner.bench.configurations import parse_config
from sooner.weights import room


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=harness.LARGE)
    parser.add_argument("--config", default="", help="options of LLM, such as 'weights=int8'")
    arguments = parser.parse_args()

    sizes = []
    room.check_weights_fit = lambda name, weight_bytes, *rest: sizes.append(weight_bytes)
    loaded = harness.load_engine(arguments.model, **parse_config(arguments.config))
    engine, text = loaded.engine, " ".join(story[0]["content"] for story in harness.stories(24))
    prompt = engine.tokenizer.encode_chat([{"role": "user", "content": f"Copy this text: {text}"}])
    harness.answer(engine, [prompt], SamplingParams(temperature=0, max_tokens=100))

    page_bytes = engine.model.page_bytes + sum(drafter.page_bytes for drafter in engine.speculator.ensemble.drafters)
    weights, kv = sizes[0] / 1e9, sum(map(bool, engine.scheduler.paging.pool.generations)) * page_bytes / 1e9
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(harness.describe(loaded))
    print(f"Weights {weights:.2f} GB, KV {kv:.2f} GB: peak {peak:.2f} GB, bound {1.1 * weights + kv + 0.5:.2f} GB")


if __name__ == "__main__":
    main()
