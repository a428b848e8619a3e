"""What an Ollama model sets beside its weights. Each setting that changes a reply is honoured, or refused by name."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sooner.errors import ModelError
from sooner.finding import ollama
from sooner.models.generation import GenerationDefaults, refuse_setting
from sooner.options import ALL_SETTINGS
from sooner.text.chat_template import Opening
from sooner.text.gguf.stand_ins import find_stand_in
from sooner.weights.gguf.header import read_header

_RENAMED = {"repeat_penalty": "repetition_penalty", "num_predict": "max_new_tokens", "stop": "stop_strings"}
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_HONOURED = ("temperature", "top_k", "top_p", "min_p", "max_new_tokens", "stop_strings", *_PENALTIES)
_IDLE_AT = {"typical_p": 1, "tfs_z": 1, "mirostat": 0, "seed": -1, "repeat_last_n": -1}
_PASSED_OVER = (
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "num_gqa", "num_thread", "main_gpu", "low_vram", "numa"),
    *("use_mmap", "use_mlock", "f16_kv", "draft_num_predict", "mirostat_eta", "mirostat_tau", "penalize_newline"),
)
"""How Ollama runs a model, and what it no longer reads."""


def with_parameters(
    defaults: GenerationDefaults, manifest: ollama.Manifest, ignored: Collection[str]
) -> GenerationDefaults:
    """They overrule those of the GGUF file."""
    if ALL_SETTINGS in ignored:
        return defaults
    stored = {_RENAMED.get(name, name): value for name, value in manifest.value("params", dict).items()}
    stored = {name: value for name, value in stored.items() if name not in ignored and name not in _PASSED_OVER}
    if all((defaults.sampling | stored).get(name, idle) == idle for name, idle in _PENALTIES.items()):
        stored.pop("repeat_last_n", None)
    for name, value in stored.items():
        if name not in _HONOURED and value != _IDLE_AT.get(name):
            raise refuse_setting(manifest.name, name, f"in its Modelfile, {name}={value!r:.60} is not supported")
    if stored.get("max_new_tokens") in (-2, -1, 0):  # No limit.
        del stored["max_new_tokens"]
    own = GenerationDefaults.from_settings({}, stored, manifest.name, origin="its Modelfile")
    # Those that were generated for a template include such as "<|im_start|>user", beside "<|im_start|>".
    stops = own.rules.stop_strings
    stops = tuple(stop for stop in stops if not any(stop != other and stop.startswith(other) for other in stops))
    rules = replace(defaults.rules, stop_strings=stops, max_new_tokens=own.rules.max_new_tokens)
    return GenerationDefaults(defaults.sampling | own.sampling, rules)


def read_opening(manifest: ollama.Manifest, ignored: Collection[str]) -> Opening:
    wanted = [kind for kind in ("system", "messages") if kind not in ignored and ALL_SETTINGS not in ignored]
    messages = manifest.value("messages", list) if "messages" in wanted else []
    if not all(map(_is_message, messages)):
        raise refuse_setting(manifest.name, "messages", "a MESSAGE in its Modelfile is not a role with text")
    return Opening(manifest.text("system") if "system" in wanted else "", messages)


def stand_in_template(manifest: ollama.Manifest, file: Path) -> str | None:
    return find_stand_in(read_header(file).metadata, _template(manifest), str(manifest.config.get("renderer") or ""))


def check_template(manifest: ollama.Manifest, ignored: Collection[str], *, has_jinja: bool) -> None:
    """Ollama's templates are Go. The Jinja one of the GGUF file stands in, unless the TEMPLATE was changed."""
    if "template" in ignored or ALL_SETTINGS in ignored:
        return
    source, parent = _template(manifest), ollama.find(str(manifest.layer("model").get("from", "")))
    is_plain = "".join(source.split()) in ("", "{{.Prompt}}") and not manifest.config.get("renderer")
    if not has_jinja and not is_plain:
        cause = "has a chat template only in Ollama's format"
    elif has_jinja and parent and _is_changed(manifest, parent):
        cause = f"has its own TEMPLATE, not that of {parent.name}"
    else:
        return
    others = "ignore_settings=template to run with the file's" if has_jinja else "tokenizer to its original on the Hub"
    remedy = f"give a Jinja one as chat_template, or set {others}"
    raise ModelError(f"{manifest.name} {cause}; {remedy}")


def _is_changed(manifest: ollama.Manifest, parent: ollama.Manifest) -> bool:
    """An inherited layer says where it is from. It may differ all the same, once the parent has been pulled again."""
    return "from" not in manifest.layer("template") and _template(manifest) != _template(parent)


def _template(manifest: ollama.Manifest) -> str:
    return manifest.text("template") or manifest.text("prompt")


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
