"""Races llama-bench on a model in the shape of Gemma 4 E2B, with random weights.

Without --llama-cpp it writes the model into FOLDER (10 GB), from which llama.cpp's converter makes the GGUF files. The
model has no tokenizer, so the converter's `set_vocab` has to be replaced by its `_set_vocab_none`.
"""

import argparse
import json
import math
import random
from pathlib import Path
from statistics import harmonic_mean

import harness
import safetensors.torch
import tokenizers
import torch
from llama_cpp_peer import FORMATS, LlamaCpp

from sooner import LLM, SamplingParams
from sooner.models.architecture import Architecture
from sooner.models.families.gemma4 import DEFAULTS

E2B = DEFAULTS | {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "final_logit_softcapping": 30.0,
}
PROMPT_TOKENS, ANSWER_TOKENS = 768, 48
_NOISE = 10_000_019


def write(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(E2B))
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(E2B["vocab_size"])}, "w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    inventory, noise = Architecture.from_folder(folder).outline().inventory, torch.randn(_NOISE)
    tensors = {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in inventory.tensors.items()}
    for wanted in inventory.matrices:
        for name, outputs, _ in wanted.parts:
            count, scaled = outputs * wanted.inputs, (noise / wanted.inputs**0.5).bfloat16()
            tensors[f"{name}.weight"] = scaled.repeat(math.ceil(count / _NOISE))[:count].view(outputs, -1).clone()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def ours(llm: LLM, seed: int) -> list[float]:
    """Tokens per second of a prompt, and of an answer to a short one."""
    prompt = random.Random(seed).choices(range(E2B["vocab_size"]), k=PROMPT_TOKENS)
    [read] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1))
    [written] = llm.generate(prompt[:1], SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS + 1, ignore_eos=True))
    return [PROMPT_TOKENS / read.stats.first_token_seconds, ANSWER_TOKENS / written.stats.decode_seconds]


def theirs(peer: LlamaCpp, weights: str) -> list[float]:
    output = peer.run("llama-bench", weights, "-p", PROMPT_TOKENS, "-n", ANSWER_TOKENS, "-r", 1, "-o", "jsonl")
    return [json.loads(line)["avg_ts"] for line in output.splitlines() if line.startswith("{")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama-cpp", type=LlamaCpp, metavar="DIR", help=LlamaCpp.LAYOUT)
    parser.add_argument("--weights", nargs="+", default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.llama_cpp:
        write(arguments.folder)
        return

    def row(weights: str) -> list[str]:
        with LLM(arguments.folder, weights=weights, draft="none", max_model_len=1024, progress=False) as llm:
            ours(llm, seed=0)  # llama-bench warms up too.
            rounds = [
                (ours(llm, seed), theirs(arguments.llama_cpp, weights)) for seed in range(1, arguments.rounds + 1)
            ]
        cells = []
        for job in range(2):
            means = [harmonic_mean(pair[side][job] for pair in rounds) for side in range(2)]
            ratios = [one[job] / other[job] for one, other in rounds]
            spread = f"[{min(ratios):.1f}, {max(ratios):.1f}]"
            cells.append(f"{means[0]:.1f} / {means[1]:.1f} = **{means[0] / means[1]:.1f}×** {spread}")
        return [f"{weights} / {FORMATS[weights]}", *cells]

    harness.print_table(["Sooner / llama.cpp", "Prefill", "Plain decoding"], map(row, arguments.weights))


if __name__ == "__main__":
    main()
