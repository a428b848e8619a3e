"""Chat templates for Ollama's own files of Gemma and gpt-oss, which hold none. They know no tools."""

from collections.abc import Mapping
from typing import Any

_SPLIT_SYSTEM = """\
{%- set has_system = messages[0].role in ('system', 'developer') -%}
{%- set system, turns = (messages[0].content, messages[1:]) if has_system else ('', messages) -%}
"""
_GEMMA3 = """\
{{- bos_token -}}
{%- for turn in turns -%}
{{- '<start_of_turn>' ~ ('model' if turn.role == 'assistant' else 'user') ~ '\\n' -}}
{{- (system ~ '\\n\\n' if system and loop.first else '') ~ turn.content | trim ~ '<end_of_turn>\\n' -}}
{%- endfor -%}
{{- '<start_of_turn>model\\n' if add_generation_prompt -}}
"""
_GEMMA4 = """\
{{- bos_token -}}
{%- if has_system or enable_thinking -%}
{{- '<|turn>system\\n' ~ ('<|think|>\\n' if enable_thinking else '') ~ system | trim ~ '<turn|>\\n' -}}
{%- endif -%}
{%- for turn in turns -%}
{%- set text = turn.content.split('<channel|>')[-1] if turn.role == 'assistant' else turn.content -%}
{{- '<|turn>' ~ ('model' if turn.role == 'assistant' else turn.role) ~ '\\n' ~ text | trim ~ '<turn|>\\n' -}}
{%- endfor -%}
{{- '<|turn>model\\n' if add_generation_prompt -}}
"""
_NO_THOUGHT = "{{- '<|channel>thought\\n<channel|>' if add_generation_prompt and not enable_thinking -}}"
_GPT_OSS = """\
{{- '<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\\n' -}}
{{- 'Knowledge cutoff: 2024-06\\nCurrent date: ' ~ strftime_now('%Y-%m-%d') ~ '\\n\\n' -}}
{{- 'Reasoning: ' ~ reasoning_effort | default('medium') ~ '\\n\\n' -}}
{{- '# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>' -}}
{{- '<|start|>developer<|message|># Instructions\\n\\n' ~ system ~ '\\n\\n<|end|>' if system -}}
{%- for turn in turns -%}
{{- '<|start|>' ~ ('assistant<|channel|>final' if turn.role == 'assistant' else 'user') -}}
{{- '<|message|>' ~ turn.content ~ '<|end|>' -}}
{%- endfor -%}
{{- '<|start|>assistant' if add_generation_prompt -}}
"""


def find_stand_in(metadata: Mapping[str, Any], go_template: str, renderer: str) -> str | None:
    """Only where Ollama's template or renderer shows that the model speaks as its family does."""
    architecture = metadata.get("general.architecture")
    if architecture == "gemma3" and "<start_of_turn>user" in go_template and not renderer:
        return _SPLIT_SYSTEM + _GEMMA3
    if architecture == "gemma4" and renderer.startswith("gemma4"):
        is_small = metadata.get("gemma4.embedding_length_per_layer_input")  # Those need no empty thought.
        return _SPLIT_SYSTEM + _GEMMA4 + ("" if is_small else _NO_THOUGHT)
    if architecture in ("gptoss", "gpt-oss") and "<|start|>system<|message|>" in go_template:
        return _SPLIT_SYSTEM + _GPT_OSS
    return None
