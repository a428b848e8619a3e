"""Has PEFT apply an adapter to a model that transformers runs."""

import importlib.util
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sooner.errors import ModelError, one_line
from sooner.finding.hub import ADAPTER_CONFIG
from sooner.weights.lora.adapter import Adapter
from sooner.weights.lora.contents import is_idle


def require_peft(adapter: Adapter) -> None:
    if importlib.util.find_spec("peft") is None:
        raise ModelError(
            f"under transformers, the adapter {adapter.name} needs PEFT; install it with: pip install peft"
        )


@contextmanager
def without_adapter(folder: Path) -> Iterator[Path]:
    """Hides one that lies beside the weights, which transformers would apply without checking that it fits."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in folder.absolute().iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path)
        yield Path(links)


def apply_adapter(module: Any, adapter: Adapter) -> Any:
    import peft

    embedding = next(name for name, part in module.named_modules() if part is module.get_input_embeddings())
    with adapter.open() as files:
        keys = [key for key in files.names if not is_idle(key)]
        tables = [files.shape(key) for key in keys if f".{embedding}." in key and key.endswith(".weight")]
    try:
        if tables and tables[0][0] != module.get_input_embeddings().num_embeddings:
            module.resize_token_embeddings(tables[0][0], mean_resizing=False)
        with warnings.catch_warnings(action="ignore"):
            adapted = peft.PeftModel(module, peft.LoraConfig.from_pretrained(str(adapter.folder)))
            unplaced = adapted.load_adapter(str(adapter.folder), "default").unexpected_keys
    except MemoryError:
        raise
    except Exception as error:  # It can fail in any way.
        raise adapter.misfit(f"cannot be applied by PEFT ({one_line(error)[:300]})") from None
    # PEFT saves the trained tokens of a tied head too, and reads only the embedding's.
    if unplaced := [key for key in unplaced if not (is_idle(key) or ".token_adapter." in key)]:
        raise adapter.misfit(f"has the tensor {unplaced[0]}, which this model has no place for")
    if not keys:
        raise adapter.misfit("has no tensor for the language model")
    return adapted.get_base_model().eval()
