import json
import random
import subprocess
import sys

import pytest
import tokenizers
from transformers import AutoTokenizer

from sooner.errors import ModelError, RequestError
from sooner.finding.lookup import find_model
from sooner.text.tokenizer import Tokenizer

FRAGMENTS = ["a", "b", " ", " ab", "\n", "é", "한국어", "🙂", "\0", "<s>", "</s>", "<|im_end|>", "<new>", " .", "'s"]
CHAT = [{"role": "user", "content": "ab é"}, {"role": "assistant", "content": " b"}, {"role": "user", "content": "a"}]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_equals_transformers(folder):
    ours, theirs = Tokenizer.from_folder(folder), AutoTokenizer.from_pretrained(folder)
    assert (ours.vocab_size, ours.eos_token_id) == (len(theirs), theirs.eos_token_id)
    assert ours.encode_chat(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    generator = random.Random(0)
    for _ in range(100):
        text = "".join(generator.choices(FRAGMENTS, k=generator.randrange(12)))
        for special in (True, False):
            ids = ours.encode(text, add_special_tokens=special)
            has_bos = ours.encode(text, add_special_tokens=False)[:1] == ours.encode("") != []
            assert ids == theirs.encode(text, add_special_tokens=special and not has_bos), text
            assert ours.decode(ids, skip_special_tokens=special) == theirs.decode(ids, skip_special_tokens=special)


def test_byte_level(byte_folder):
    assert_equals_transformers(byte_folder)


def test_real_tokenizer():
    assert_equals_transformers(find_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False))


def test_digits_are_split_as_the_model_was_trained():
    """Here AutoTokenizer departs from tokenizer.json: it rebuilds GPT-2's pipeline, without SmolLM2's digit rule."""
    folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert Tokenizer.from_folder(folder).encode("x\n\n1.  23") == stored.encode("x\n\n1.  23").ids


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "config", [{}, {"legacy": True}, {"add_prefix_space": False}, {"add_bos_token": False}], ids=str
)
def test_sentencepiece(sentencepiece_folder, family, config):
    (sentencepiece_folder / "config.json").write_text(json.dumps({"model_type": family}))
    edit(sentencepiece_folder / "tokenizer_config.json", **config)
    assert_equals_transformers(sentencepiece_folder)


def test_every_family_is_spaced_as_in_transformers(sentencepiece_folder):
    text, spacings = "ab</s>ab</s> b", set()
    for family in (
        "llama",
        "mistral",
        "mixtral",
        "ministral",
        "phi3",
        "phimoe",
        "jamba",
        "ernie4_5",
        "granite",
        "olmo",
    ):
        (sentencepiece_folder / "config.json").write_text(json.dumps({"model_type": family}))
        expected = AutoTokenizer.from_pretrained(sentencepiece_folder).encode(text)
        assert Tokenizer.from_folder(sentencepiece_folder).encode(text) == expected, family
        spacings.add(tuple(expected))
    assert len(spacings) == 2


@pytest.mark.parametrize("config", [{}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_code_llama(sentencepiece_folder, config):
    (sentencepiece_folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    edit(sentencepiece_folder / "tokenizer_config.json", tokenizer_class="CodeLlamaTokenizer", **config)
    expected = AutoTokenizer.from_pretrained(sentencepiece_folder).apply_chat_template(CHAT, return_dict=False)
    assert Tokenizer.from_folder(sentencepiece_folder).encode_chat(CHAT) == expected


def test_a_raw_prompt_has_one_bos(sentencepiece_folder):
    tokenizer = Tokenizer.from_folder(sentencepiece_folder)
    assert tokenizer.encode("<s>ab").count(1) == tokenizer.encode("ab").count(1) == 1
    assert tokenizer.encode("<s><s>ab").count(1) == 2


@pytest.mark.parametrize(
    "config",
    [
        {"added_tokens_decoder": {"259": {"content": "<new>", "special": False, "lstrip": True}}},
        {"additional_special_tokens": ["<new>"]},
        {"extra_special_tokens": {"image_token": "<new>"}},
        {"eos_token": "<new>"},
        {"split_special_tokens": True},
    ],
    ids=str,
)
def test_tokens_declared_in_the_config(byte_folder, config):
    edit(byte_folder / "tokenizer_config.json", **config)
    assert_equals_transformers(byte_folder)


def test_special_tokens_map(sentencepiece_folder):
    (sentencepiece_folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<unk>"}}))
    assert Tokenizer.from_folder(sentencepiece_folder).eos_token_id == 0
    assert_equals_transformers(sentencepiece_folder)


def test_bad_text_and_ids(byte_folder):
    tokenizer = Tokenizer.from_folder(byte_folder)
    with pytest.raises(RequestError, match=r"lone surrogate .* position 1"):
        tokenizer.encode("a\ud83d")
    assert tokenizer.decode([-1, 97, 259, 2**70]) == "a"


def test_bad_files(byte_folder):
    edit(byte_folder / "tokenizer_config.json", eos_token={"text": "x"})
    with pytest.raises(ModelError, match="malformed special tokens"):
        Tokenizer.from_folder(byte_folder)
    (byte_folder / "tokenizer.json").write_text('{"version"')
    with pytest.raises(ModelError, match="not a valid tokenizer"):
        Tokenizer.from_folder(byte_folder)
    (byte_folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        Tokenizer.from_folder(byte_folder)


def toy(words, added=()):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: token for token, word in enumerate(words)}))
    backend.add_special_tokens(list(added))
    return Tokenizer(backend, None, {})


@pytest.mark.parametrize(
    ("draft", "reason"),
    [
        (toy("abc", "XY"), None),
        (toy("abc"), None),
        (toy("abc", "XYZ"), None),
        (toy("abc", "XZ"), None),
        (toy("abc", "YX"), "token 3 is 'X' for the model but 'Y' for the draft"),
        (toy("acb", "XY"), "token 1 is 'b' for the model but 'c' for the draft"),
        (toy("ab"), "the model has 5 tokens but the draft has 2"),
    ],
)
def test_explain_mismatch(draft, reason):
    assert toy("abc", "XY").explain_mismatch(draft) == reason


def test_fingerprint_follows_the_ids():
    assert toy("abc", "X").fingerprint == toy("abcX").fingerprint != toy("acb", "X").fingerprint


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_loading_imports_neither_transformers_nor_torch(sentencepiece_folder, family):
    (sentencepiece_folder / "config.json").write_text(json.dumps({"model_type": family}))
    script = (
        "import pathlib, sys; from sooner.text.tokenizer import Tokenizer;"
        f"Tokenizer.from_folder(pathlib.Path(sys.argv[1])).encode_chat({CHAT});"
        "assert not {'transformers', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, sentencepiece_folder], check=True)
