"""`sooner serve` with a model that follows a script, so that clients' bodies can stay at their defaults.

It asks for the weather and then reports it, unless its last message holds `say(...)`, or the word "freely".
"""

import re
import sys
import time
from pathlib import Path

import tokenizers

from sooner.sampling.processors import MultinomialProcessor

PROGRAM = (
    sys.executable,
    "-c",
    f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); from support.scripted import serve; serve()",
)
FIM_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
CONTEXT = 4096
THOUGHT = "I should look."
THINKING = f"<think>\n{THOUGHT}\n</think>\n\n"
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call(name="weather", arguments='{"city": "Bergen"}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def say(answer):
    return f"say({answer.encode().hex()})"


def save_model(folder):
    from support.formats import tokenizer_of
    from support.tiny import save_tiny_model

    save_tiny_model(folder, vocab_size=272, max_position_embeddings=CONTEXT)
    tokenizer_of(folder, "hermes", "added")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(FIM_TOKENS)
    backend.save(str(folder / "tokenizer.json"))


class Script(MultinomialProcessor):
    def __init__(self, folder):
        super().__init__(1.0)
        self._backend = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")

    def _process_after(self, logits, tokens, path):
        text = self._backend.decode([*tokens, *path], skip_special_tokens=False)
        prompt, *_, written = re.split(
            r"<\|im_start\|>assistant\n(?!.*<\|im_start\|>)|<\|fim_middle\|>", text, flags=re.S
        )
        last = prompt.rpartition("<|im_start|>")[2].removesuffix("<|im_end|>")
        if "freely" in last:
            return logits
        if "slowly" in last:
            time.sleep(0.01)
        if said := re.search(r"say\((\w*)\)", last):
            answer = bytes.fromhex(said[1]).decode()
        else:
            answer = f"It is {last[5:]}" if last.startswith("tool\n") else THINKING + call()
        rest = answer[len(written) :] if answer.startswith(written) else ""
        logits[..., self._backend.encode(rest + "<|im_end|>").ids[0]] += 1000
        return logits


def serve():
    from sooner.cli import serve as command
    from sooner.cli.main import execute
    from sooner.server import sending

    sending.KEEP_ALIVE_SECONDS = 0.2
    command._read_defaults = lambda _: {"logits_processor": Script(sys.argv[2])}
    sys.exit(execute(sys.argv[1:]))
