"""Finds out what a model is and how it will run, from its small files alone."""

import importlib.util
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sooner.errors import ModelError, OptionError
from sooner.finding import ollama
from sooner.finding.lookup import find_model, find_tokenizer, model_name
from sooner.models import modelfile
from sooner.models.adapted import adapt_architecture, adapt_defaults, adapt_layout, adapt_tokenizer
from sooner.models.architecture import Architecture, UnsupportedArchitectureError
from sooner.models.generation import GenerationDefaults, refuse_setting
from sooner.models.layout import DecoderLayout
from sooner.models.learned.checkpoints import is_learned_drafter
from sooner.models.peft_module import require_peft
from sooner.options import QUANTISED, Options
from sooner.sampling.rules import ModelRules
from sooner.text.tokenizer import Tokenizer
from sooner.weights.checkpoint import Checkpoint
from sooner.weights.lora.adapter import NO_ADAPTER, Adapter, find_adapted


@dataclass(frozen=True)
class Source:
    given: Any
    """A name, a folder or a loaded model. With an adapter, it is the base's."""
    name: str
    weights: str
    architecture: Architecture | None
    """None if transformers runs it."""
    tokenizer: Tokenizer
    defaults: GenerationDefaults
    folder: Path | None = None
    """Of its small files, or its GGUF file. None for a loaded model."""
    adapter: Adapter | None = None
    unadapted: Architecture | None = None
    """The architecture without the tokens that the adapter may add."""
    kv_cache_dtype: str = "auto"

    @property
    def title(self) -> str:
        return f"{self.name} with LoRA {self.adapter.name}" if self.adapter else self.name

    def lay_out(self, checkpoint: Checkpoint, stack: ExitStack) -> DecoderLayout:
        """The checkpoint and the adapter stay open as long as `stack`."""
        stack.enter_context(checkpoint)
        base = self.unadapted or self.architecture
        assert base
        layout = DecoderLayout(base, checkpoint, self.weights, kv_cache_dtype=self.kv_cache_dtype)
        return adapt_layout(layout, self.adapter, stack)

    def fetch_weights(self, progress: bool) -> Path:
        return find_model(self.given, progress=progress, found=self.folder)


def inspect_model(given: Any, weights: str | None, options: Options, tokenizer: Any = None) -> Source:
    """`weights=None` is the quickest format: rounding a draft model cannot change the text, and halves its time."""
    if isinstance(given, torch.nn.Module):
        return _inspect_loaded(given, weights, options, tokenizer)
    if not isinstance(given, str | os.PathLike):
        raise OptionError(
            f"the model must be a Hub name, a folder or a transformers model, not a {type(given).__name__}"
        )
    base, folder, adapter = find_adapted(given, options.lora, options.progress)
    try:
        architecture = _native_architecture(folder, options)
    except ModelError as error:
        if base is given:
            raise
        raise ModelError(f"{error}, and give that with lora={given}") from None
    if architecture is None and weights in QUANTISED:
        raise OptionError(
            f"weights={weights} needs the native decoder, which does not run {model_name(folder)}; drop it"
        )
    if tokenizer is not None:
        tokenizer = _read_tokenizer(tokenizer, options)
    elif adapter and adapter.folder != folder:
        tokenizer = adapt_tokenizer(partial(Tokenizer.from_folder, folder), adapter)
    else:
        tokenizer = Tokenizer.from_folder(folder)
    defaults = GenerationDefaults.from_folder(folder, options.ignore_settings)
    unadapted = architecture
    if adapter:
        defaults = adapt_defaults(defaults, adapter, options.ignore_settings)
        if architecture:
            architecture = adapt_architecture(architecture, adapter)
        else:
            require_peft(adapter)
    weights = weights or ("int8" if architecture else "auto")
    source = Source(base, model_name(folder), weights, architecture, tokenizer, defaults, folder, adapter, unadapted)
    source = replace(source, kv_cache_dtype=options.kv_cache_dtype)
    manifest = ollama.manifest_of(base, folder)
    return _with_modelfile(source, manifest, options) if manifest else source


def _with_modelfile(source: Source, manifest: ollama.Manifest, options: Options) -> Source:
    ignored, tokenizer = options.ignore_settings, source.tokenizer
    assert source.folder
    if not tokenizer.has_chat_template and (stand_in := modelfile.stand_in_template(manifest, source.folder)):
        tokenizer = tokenizer.with_template(stand_in)
    if options.chat_template is None:
        modelfile.check_template(manifest, ignored, has_jinja=tokenizer.has_chat_template)
    tokenizer = tokenizer.with_opening(modelfile.read_opening(manifest, ignored))
    defaults = modelfile.with_parameters(source.defaults, manifest, ignored)
    return replace(source, name=manifest.name, tokenizer=tokenizer, defaults=defaults)


def read_rules(target: Source) -> ModelRules:
    """Those of the model's own files, with what its tokenizer adds to them."""
    rules, tokenizer = target.defaults.rules, target.tokenizer
    if rules.stop_strings and not tokenizer.vocab_size:
        raise refuse_setting(target.name, "stop_strings", "its stop_strings read the text, but no tokenizer= is given")
    stop_token_ids = []
    for string in rules.stop_strings:
        ids = tokenizer.encode(string, add_special_tokens=False)
        if any(map(tokenizer.is_special, ids)):
            if len(ids) > 1:
                cause = f"{string!r} in its stop_strings joins a special token to more text, which is not supported"
                raise refuse_setting(target.name, "stop_strings", cause)
            stop_token_ids += ids
    own_eos = () if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,)
    return replace(rules, eos_token_ids=rules.eos_token_ids.union(own_eos), stop_token_ids=tuple(stop_token_ids))


def check_tokenizers(target: Source, draft: Source) -> None:
    both_known = target.tokenizer.vocab_size and draft.tokenizer.vocab_size
    if both_known and (mismatch := target.tokenizer.explain_mismatch(draft.tokenizer)):
        raise ModelError(
            f"{draft.name} has another tokenizer than {target.name} ({mismatch}); "
            "draft with a smaller model of the same family, or with none"
        )


def _native_architecture(folder: Path, options: Options) -> Architecture | None:
    if folder.is_file():
        if options.backend == "transformers":
            raise OptionError(
                f"backend=transformers runs no GGUF file; drop it, or use the safetensors of {folder.name}"
            )
        return Architecture.from_folder(folder)
    if is_learned_drafter(folder):
        raise ModelError(f"{model_name(folder)} is a drafter, not a language model; give it as the draft of its model")
    reason = "backend=transformers needs that package"
    if options.backend != "transformers":
        try:
            return Architecture.from_folder(folder)
        except UnsupportedArchitectureError as error:
            if options.backend != "auto":
                raise
            reason = str(error).partition(";")[0] + ", which only transformers could run"
    if importlib.util.find_spec("transformers") is None:
        raise ModelError(f"{reason}; install it with: pip install 'transformers>=5.27'")
    from sooner.models.pretrained import check_causal

    check_causal(folder)
    return None


def _inspect_loaded(module: Any, weights: str | None, options: Options, tokenizer: Any) -> Source:
    name = getattr(module, "name_or_path", None) or type(module).__name__
    if not hasattr(module, "generation_config") or getattr(module.config, "is_encoder_decoder", False):
        raise ModelError(f"{type(module).__name__} is no causal language model; load one with AutoModelForCausalLM")
    if options.lora not in (None, NO_ADAPTER):
        raise OptionError("a loaded model runs as it is; apply the adapter with PEFT, or give the model's name instead")
    if weights not in (None, "auto"):
        raise OptionError(f"a loaded model runs as it is; drop weights={weights}, or give its name or folder instead")
    defaults = GenerationDefaults.from_settings(
        module.config.to_dict(), module.generation_config.to_diff_dict(), name, options.ignore_settings
    )
    if tokenizer is not None:
        return Source(module, name, "auto", None, _read_tokenizer(tokenizer, options), defaults)
    try:
        found = _read_tokenizer(name, options) if module.name_or_path else Tokenizer.blank()
    except ModelError:
        found = Tokenizer.blank()
    return Source(module, name, "auto", None, found, defaults)


def _read_tokenizer(given: Any, options: Options) -> Tokenizer:
    if isinstance(given, Tokenizer):
        return given
    if isinstance(given, str | os.PathLike):
        return Tokenizer.from_folder(find_tokenizer(given, progress=options.progress))
    return Tokenizer.from_transformers(given)
