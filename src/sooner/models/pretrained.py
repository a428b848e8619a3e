"""Has transformers load a folder that the native decoder does not run."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from sooner.errors import ModelError, one_line
from sooner.finding.folder import read_json
from sooner.finding.lookup import model_name
from sooner.models.config import refuse_quantised
from sooner.weights.unused import refuse_unused


def check_causal(folder: Path) -> None:
    config = read_json(folder / "config.json")
    family, classes = config.get("model_type"), config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else None
    expected = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(family)) or _wrapper(config)
    # Classifiers and drafter heads share their model_type with the language model.
    is_generator = name in (None, expected) or str(name).endswith("ForConditionalGeneration")
    if not expected or not is_generator or config.get("is_encoder_decoder"):
        described = f"has architecture {name or family!r}" if name or family else "names no architecture in config.json"
        raise ModelError(f"{model_name(folder)} {described}; use a causal language model that transformers knows")
    refuse_quantised(folder, config)


def load_pretrained(folder: Path, weights: str, device: str, *, is_draft: bool = False) -> Any:
    dtype = torch.float32 if weights == "float32" else "auto"
    is_wrapped = _wrapper(read_json(folder / "config.json"))
    loader: Any = transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM
    try:
        with quietly():
            module, report = loader.from_pretrained(
                folder, dtype=dtype, output_loading_info=True, trust_remote_code=False, use_safetensors=True
            )
    except MemoryError:
        raise
    except Exception as error:
        raise ModelError(
            f"transformers cannot load {model_name(folder)} ({one_line(error)[:300]}); check its files"
        ) from None
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random.
        raise ModelError(f"{model_name(folder)} lacks the tensor {missing[0]}; download it again, or use another model")
    if not is_draft:
        _refuse_unused(folder, module, report["unexpected_keys"])
    _apply_attn_factor(module)
    return module.to(device).eval()


def _wrapper(config: Mapping[str, Any]) -> str | None:
    """The class of a model that is not listed as causal, but only adds images to one that is, as Mistral 3 does."""
    family, text = str(config.get("model_type")), config.get("text_config")
    text_family = str(text.get("model_type")) if isinstance(text, dict) else None
    if family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or text_family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return None
    return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(family)


def _apply_attn_factor(module: Any) -> None:
    """As the native decoder does. transformers passes over this setting of YaRN."""
    for part in module.modules():
        if getattr(part, "rope_type", None) == "yarn" and hasattr(part, "attention_scaling"):
            rope = part.config.rope_parameters
            if rope.get("attention_factor") is None:
                part.attention_scaling *= rope.get("attn_factor") or 1


def _refuse_unused(folder: Path, module: Any, unexpected: Collection[str]) -> None:
    parts = [part for part in (module.get_decoder(), module.get_output_embeddings()) if part is not None]
    running = {id(weight) for part in parts for weight in part.parameters()}
    used = [name for name, weight in module.named_parameters(remove_duplicate=False) if id(weight) in running]
    # A checkpoint of the bare decoder, such as GPT-2's, has names without this prefix.
    bare = [name.removeprefix(f"{module.base_model_prefix}.") for name in used]
    refuse_unused(folder, unexpected, used + bare)


@contextmanager
def quietly() -> Iterator[None]:
    logging: Any = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
