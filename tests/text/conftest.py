import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from support.tiny import save_tiny_tokenizer


@pytest.fixture
def byte_folder(tmp_path):
    save_tiny_tokenizer(tmp_path / "bytes")
    return tmp_path / "bytes"


@pytest.fixture
def sentencepiece_folder(tmp_path):
    """A tokenizer stored as Llama 2's is."""
    merges = [("▁", "a"), ("▁", "b"), ("a", "b"), ("▁a", "b"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abé", *map("".join, merges)]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(pieces[:3])
    backend.enable_truncation(4)
    backend.enable_padding(length=40, pad_token="<unk>")
    folder = tmp_path / "sentencepiece"
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": False, "special": True},
        "eos_token": "</s>",
        "chat_template": "{{ bos_token }}{% for message in messages %}{{ message.content + eos_token }}{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
