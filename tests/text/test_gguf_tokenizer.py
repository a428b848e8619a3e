import json

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from tokenizers import pre_tokenizers

from sooner.errors import ModelError
from sooner.text.detokenizer import Detokenizer
from sooner.text.gguf.byte_level import RULES
from sooner.text.tokenizer import Tokenizer
from support.gguf_files import write_gguf

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
LETTERS = sorted(pre_tokenizers.ByteLevel.alphabet())
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "\t",
    "a",
    "b",
    "the",
    "It's",
    "12345",
    "é",
    "e\u0301",
    "नमस्ते",
    "中文",
    "🦙",
    "./",
    "<|im_end|>",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS)).map("".join)


@pytest.fixture
def load(tmp_path_factory):
    def load(settings, **other):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items() if value is not None}
        return Tokenizer.from_folder(write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", metadata | other))

    return load


def byte_level(pre="gpt-2", merges=("a b",), words=(), added=("<s>", "</s>"), **settings):
    tokens = [*LETTERS, *(merge.replace(" ", "") for merge in merges), *words]
    named = {"bos_token_id": len(tokens), "eos_token_id": len(tokens) + 1}
    types = [NORMAL] * len(tokens) + [CONTROL] * len(added)
    listed = {"tokens": [*tokens, *added], "token_type": types, "merges": list(merges)}
    return {"model": "gpt2", "pre": pre, **listed, **named, **settings}


def sentencepiece(pieces=("▁a", "ab", "▁ab", "▁b", "▁▁", "▁", "a", "b"), scores=None, added=(), **settings):
    """`added` are pairs of a token and its type."""
    tokens = ["<unk>", "<s>", "</s>", *BYTES, *pieces, *(token for token, _ in added)]
    types = [UNKNOWN, CONTROL, CONTROL, *[BYTE] * 256, *[NORMAL] * len(pieces), *(kind for _, kind in added)]
    scores = [0.0] * 259 + (scores or [-float(rank) for rank in range(len(pieces))]) + [-1000.0] * len(added)
    return {"model": "llama", "tokens": tokens, "token_type": types, "scores": scores, **settings}


def spell(tokenizer, text, **options):
    return [tokenizer.vocabulary.pieces[token] for token in tokenizer.encode(text, **options)]


def words(tokenizer, text):
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    return [backend.decoder.decode([word]) for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]


def test_smollm_is_what_its_folder_gives(load, smollm_folder):
    original = Tokenizer.from_folder(smollm_folder)
    pieces = original.vocabulary.pieces
    merges = json.loads(original.to_json())["model"]["merges"]
    stored = {"model": "gpt2", "pre": "smollm", "merges": [" ".join(pair) for pair in merges], "eos_token_id": 2}
    stored["tokens"] = [*pieces, "[PAD49152]"]
    stored["token_type"] = [CONTROL if original.is_special(token) else NORMAL for token in range(len(pieces))] + [
        UNUSED
    ]
    template = json.loads((smollm_folder / "tokenizer_config.json").read_text())["chat_template"]
    tokenizer = load(stored, **{"tokenizer.chat_template": template})
    assert (tokenizer.fingerprint, tokenizer.eos_token_id) == (original.fingerprint, original.eos_token_id)
    assert tokenizer.explain_mismatch(original) is original.explain_mismatch(tokenizer) is None

    @given(TEXTS)
    @settings(max_examples=60)
    def same(text):
        chat = [{"role": "user", "content": text}]
        assert tokenizer.encode(text) == original.encode(text)
        assert tokenizer.encode_chat(chat) == original.encode_chat(chat)
        assert tokenizer.decode(original.encode(text)) == original.decode(original.encode(text))

    same()


@pytest.mark.parametrize(("pre", "name"), [("qwen2", "Qwen2"), ("qwen35", "Qwen3_5"), ("gpt-2", "GPT2")])
def test_text_is_split_and_normalised_as_in_transformers(load, pre, name):
    theirs = getattr(transformers, f"{name}Tokenizer")().backend_tokenizer
    ours = tokenizers.Tokenizer.from_str(load(byte_level(pre)).to_json())
    assert repr(ours.normalizer) == repr(theirs.normalizer)

    @given(TEXTS)
    def same(text):
        assert ours.pre_tokenizer.pre_tokenize_str(text) == theirs.pre_tokenizer.pre_tokenize_str(text)

    same()


@pytest.mark.parametrize(
    ("pre", "architecture", "expected"),
    [
        ("llama-bpe", "llama", "camelCase|'S| | |123|4|.\n|/a"),
        ("gpt-4o", "gpt-oss", "camel|Case'S| | |123|4|.\n/|a"),
        ("tekken", "llama", "camel|Case|'S| | |1|2|3|4|.\n/|a"),
        ("tekken-num3", "mistral3", "camel|Case|'S| | |1|234|.\n/|a"),
        ("refact", "llama", "camelCase|'|S|  |1|2|3|4|.|\n|/|a"),
        ("refact", "granitemoe", "camelCase|'|S| | 1234|.|\n|/|a"),
    ],
)
def test_each_way_of_splitting(load, pre, architecture, expected):
    tokenizer = load(byte_level(pre), **{"general.architecture": architecture})
    assert words(tokenizer, expected.replace("|", "")) == expected.split("|")


def test_no_way_of_splitting_loses_text(load):
    for pre in RULES:
        tokenizer, text = load(byte_level(pre)), "".join(FRAGMENTS).replace("e\u0301", "")
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_what_the_file_says_overrules_what_its_pre_tokenizer_implies(load):
    assert spell(load(byte_level("llama-bpe", words=["abc"])), "abc") == ["<s>", "abc"]
    assert spell(load(byte_level("dbrx", words=["abc"])), "abc") == ["ab", "c"]
    assert spell(load(byte_level("llama-bpe", add_bos_token=False, add_eos_token=True)), "a") == ["a", "</s>"]
    assert spell(load(byte_level("llama-bpe")), "<s>a") == ["<s>", "a"]
    assert spell(load(byte_level(merges=[]) | {"merges": None}), "ab") == ["a", "b"]
    composing = load(byte_level(**{"normalizer.nfc": True}))
    assert composing.encode("e\u0301") == composing.encode("é")


def test_a_file_that_names_no_pre_tokenizer_needs_a_vocabulary_that_tells(load):
    stored, mistral = byte_level(None), {"general.architecture": "mistral3"}
    with pytest.raises(ModelError, match="does not name its pre-tokenizer; set tokenizer"):
        load(stored, **mistral)
    stored["tokens"][3] = "[INST]"
    assert words(load(stored, **mistral), "aB12") == ["a", "B", "1", "2"]


def test_sentencepiece_merges_by_score(load):
    pieces = ("ab", "bc", "▁", "a", "b", "c")
    for scores, expected in [([-1.0, -2.0], ["ab", "c"]), ([-2.0, -1.0], ["a", "bc"])]:
        assert spell(load(sentencepiece(pieces, scores + [-9.0] * 4)), "abcé") == [
            "<s>",
            "▁",
            *expected,
            "<0xC3>",
            "<0xA9>",
        ]
    dropped = sentencepiece(("▁▁", "▁a", *pieces))
    dropped["scores"] = [-1000.0] * len(dropped["tokens"])
    assert spell(load(dropped), " abc") == ["<s>", "▁", "▁a", "bc"]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({}, "▁ ▁a </s> ▁b </s> ▁b"),
        ({"metaspace.prepend_scheme": "first"}, "▁a </s> b </s> ▁b"),
        ({"add_space_prefix": False}, "▁a </s> b </s> ▁b"),
    ],
)
def test_where_sentencepiece_adds_a_space(load, stored, expected):
    assert spell(load(sentencepiece(**stored)), " a</s>b</s> b") == ["<s>", *expected.split()]


def test_gemma_adds_none_though_ollamas_files_do_not_say_so(load):
    assert spell(load(sentencepiece(), **{"general.architecture": "gemma3"}), "a</s>b") == ["<s>", "a", "</s>", "b"]


def test_gemma3s_runs_of_spaces_are_restored(load):
    added = [("  ", USER_DEFINED), ("   ", USER_DEFINED), ("<b>", USER_DEFINED)]
    tokenizer = load(sentencepiece(("▁a", "▁", "a"), added=added, add_space_prefix=False))
    assert spell(tokenizer, "a  a     a<b>") == ["<s>", "a", "▁▁", "a", "▁▁▁", "▁▁", "a", "<b>"]
    assert tokenizer.decode(tokenizer.encode("  a<b>")) == "  a<b>"


@pytest.mark.parametrize(
    "kind", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}], ids=["llama.cpp", "Ollama"]
)
def test_gemma4_has_merges_a_bos_and_special_markers(load, kind):
    added = [("<|channel>", USER_DEFINED)]
    tokenizer = load(sentencepiece(added=added, merges=["a b"], bos_token_id=1, add_bos_token=False, **kind))
    assert spell(tokenizer, "a ab<|channel>") == ["<s>", "a", "▁", "ab", "<|channel>"]
    assert tokenizer.decode(tokenizer.encode(" a<|channel>")) == " a"


def test_phis_markers_swallow_spaces(load):
    stored = sentencepiece(added=[("<|user|>", CONTROL), ("[PAD268]", UNKNOWN)])
    tokenizer = load(stored, **{"general.architecture": "phi3"})
    assert spell(tokenizer, "<|user|>\na") == ["<s>", "<|user|>", "▁a"]
    assert tokenizer.vocab_size == 268


@pytest.mark.parametrize("stored", [byte_level("qwen2"), sentencepiece()], ids=["bytes", "sentencepiece"])
def test_streams_grammars_and_markers(load, stored):
    tokenizer = load(stored, **{"tokenizer.chat_template": "{{ messages[0].content + eos_token }}"})
    text = 'ab  "é🦙" b'
    prompt = tokenizer.outlined_chat([{"role": "user", "content": "a</s>b"}], {})
    assert [token for token in prompt if tokenizer.is_special(token)] == [tokenizer.eos_token_id] == prompt[-1:]
    assert tokenizer.decode(prompt) == "a</s>b"
    stream = Detokenizer(tokenizer, prompt)
    assert "".join(map(stream.push, tokenizer.encode(text))) == text
    index = LLTokenizer(tokenizer.to_json(), tokenizer.vocab_size, [tokenizer.eos_token_id])
    forced = index.tokenize_str(text)
    assert b"".join(map(tokenizer.token_bytes, forced)).decode() == text
    matcher = LLMatcher(index, LLMatcher.grammar_from_regex(text))
    assert matcher.consume_tokens(forced)
    assert matcher.is_accepting()


def test_an_added_token_that_the_model_has_no_row_for_is_left_out(tmp_path):
    metadata = {f"tokenizer.ggml.{key}": one for key, one in sentencepiece(added=[("<image>", CONTROL)]).items()}
    path = write_gguf(tmp_path / "model.gguf", metadata, {"token_embd.weight": np.zeros((267, 2), np.float32)})
    assert Tokenizer.from_folder(path).vocabulary.pieces[266:] == ["b"]


def test_named_templates_and_markers_stored_as_ordinary_tokens(load):
    templates = {"tokenizer.chat_template": "{{ bos_token }}<|go|>", "tokenizer.chat_template.tool_use": "tools"}
    tokenizer, chat = load(byte_level(words=["<|go|>"]), **templates), [{"role": "user", "content": "a"}]
    assert tokenizer.encode_chat(chat) == [258, 257]
    assert tokenizer.is_special(257)
    assert tokenizer.render_chat(chat, tools=[]) == "tools"
    assert not load(byte_level()).has_chat_template


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({}, "has no tokenizer"),
        (byte_level("falcon"), "the pre-tokenizer 'falcon'"),
        (byte_level(model="bert"), "of the kind 'bert'"),
        (sentencepiece(remove_extra_whitespaces=True), "with remove_extra_whitespaces"),
        (sentencepiece(**{"metaspace.prepend_scheme": "last"}), "prepend_scheme 'last'"),
        (byte_level() | {"merges": ["a missing_and_longer_than_any"]}, "damaged tokenizer"),
        (byte_level() | {"merges": ["</s> </s>"]}, "damaged tokenizer"),
        (byte_level() | {"merges": ["ab"]}, "damaged tokenizer"),
        (byte_level() | {"merges": None}, "list of merges"),
        (byte_level(token_type=[1]), "list of token_type"),
        (byte_level(tokens=[1, 2]), "list of tokens"),
        (byte_level(words=["a"]), "'a' occurs twice"),
        (byte_level(add_bos_token="yes"), "add_bos_token is 'yes'"),
        (sentencepiece() | {"scores": None}, "list of scores"),
    ],
)
def test_refusals(load, stored, cause, capfd):
    with pytest.raises(ModelError, match=cause) as caught:
        load(stored)
    assert "\n" not in str(caught.value)
    assert capfd.readouterr().err == ""
