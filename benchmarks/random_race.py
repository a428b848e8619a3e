"""Races llama-bench on random weights, in the shapes of models that are not at hand.

With --write it writes the model into FOLDER (up to 10 GB), from which llama.cpp's converter makes the GGUF files. The
model has no tokenizer, so the converter's `set_vocab` has to be replaced by its `_set_vocab_none`.
"""

import argparse
import itertools
import json
import random
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import harness
import safetensors.torch
import tokenizers
import torch
from llama_cpp_peer import FORMATS, LlamaCpp

from sooner import LLM, SamplingParams
from sooner.models.architecture import Architecture
from sooner.models.families import gemma4, qwen3_5

E2B = gemma4.DEFAULTS | {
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
_SMALL_QWEN = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
}
_DENSE = {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "intermediate_size": 3584}
_EXPERTS = {"model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"], "num_experts": 64}
SHAPES = {
    "gemma-4-e2b": E2B,
    "qwen3.5-0.8b": qwen3_5.DENSE | _SMALL_QWEN | _DENSE,
    "qwen3.5-3b-a0.8b": qwen3_5.MOE | _SMALL_QWEN | _EXPERTS,
}
PROMPT_TOKENS, ANSWER_TOKENS = 768, 48
_NOISE = 10_000_019


def write(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(config["vocab_size"])}, "w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    inventory, noise = Architecture.from_folder(folder).outline().inventory, torch.randn(_NOISE)
    tensors = {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in inventory.tensors.items()}
    for wanted in inventory.matrices:
        scaled = (noise / wanted.inputs**0.5).bfloat16()
        for (name, outputs, _), expert in itertools.product(wanted.parts, range(max(wanted.experts, 1))):
            count, start = outputs * wanted.inputs, random.randrange(_NOISE // 2)
            values = scaled.repeat(count // _NOISE + 2) if start + count > _NOISE else scaled
            tensors[f"{name.format(expert)}.weight"] = values[start : start + count].view(outputs, -1).clone()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def ours(llm: LLM, seed: int) -> list[float]:
    """Tokens per second of a prompt, and of an answer to a short one."""
    prompt = random.Random(seed).choices(range(llm.tokenizer.vocab_size), k=PROMPT_TOKENS)
    [read] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1))
    [written] = llm.generate(prompt[:1], SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS + 1, ignore_eos=True))
    return [PROMPT_TOKENS / read.stats.first_token_seconds, ANSWER_TOKENS / written.stats.decode_seconds]


def theirs(peer: LlamaCpp, weights: str) -> list[float]:
    output = peer.run("llama-bench", weights, "-p", PROMPT_TOKENS, "-n", ANSWER_TOKENS, "-r", 1, "-o", "jsonl")
    return [json.loads(line)["avg_ts"] for line in output.splitlines() if line.startswith("{")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--write", choices=SHAPES)
    job.add_argument("--llama-cpp", type=LlamaCpp, metavar="DIR", help=LlamaCpp.LAYOUT)
    parser.add_argument("--weights", nargs="+", default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.write:
        write(arguments.folder, SHAPES[arguments.write])
        return

    def row(weights: str) -> list[str]:
        with LLM(arguments.folder, weights=weights, draft="none", max_model_len=1024, progress=False) as llm:
            ours(llm, seed=0)  # llama-bench warms up too.
            rounds = [
                (ours(llm, seed), theirs(arguments.llama_cpp, weights)) for seed in range(1, arguments.rounds + 1)
            ]
        cells = []
        for kind in range(2):
            means = [harmonic_mean(pair[side][kind] for pair in rounds) for side in range(2)]
            ratios = [one[kind] / other[kind] for one, other in rounds]
            spread = f"[{min(ratios):.1f}, {max(ratios):.1f}]"
            cells.append(f"{means[0]:.1f} / {means[1]:.1f} = **{means[0] / means[1]:.1f}×** {spread}")
        return [f"{weights} / {FORMATS[weights]}", *cells]

    harness.print_table(["Sooner / llama.cpp", "Prefill", "Plain decoding"], map(row, arguments.weights))


if __name__ == "__main__":
    main()
