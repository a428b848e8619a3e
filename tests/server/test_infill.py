"""Fill-in-the-middle, in each family's spelling and on both routes."""

import pytest
import tokenizers
from server.test_refusals import assert_refused
from tokenizers import decoders, models, normalizers, processors

from sooner.text.infill import Gap, Infiller
from sooner.text.tokenizer import Tokenizer
from support.scripted import say
from support.servers import events_of


def sentencepiece(markers, merges=()):
    """It puts a BOS and a space before a text, as Llama 2's does."""
    pieces = ["<s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += dict.fromkeys(piece for first, second in merges for piece in (second, first + second))
    backend = tokenizers.Tokenizer(
        models.BPE({piece: at for at, piece in enumerate(pieces)}, list(merges), byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(["<s>"])
    backend.add_tokens([tokenizers.AddedToken(marker, normalized=False) for marker in markers])
    return Tokenizer(backend, None, {})


@pytest.mark.parametrize(
    ("markers", "prompt"),
    [
        (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], "<s><fim_prefix> a<fim_suffix>b<fim_middle>"),
        (["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"], "<s> <PRE> a <SUF>b <MID>"),
        (
            [f"<\uff5cfim▁{one}\uff5c>" for one in ("begin", "hole", "end")],
            "<s><|fim begin|> a<|fim hole|>b<|fim end|>",
        ),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], "<s>[SUFFIX]b[PREFIX] a"),
    ],
)
def test_each_family_has_its_order_and_code_stays_text(markers, prompt):
    infiller = Infiller(tokenizer := sentencepiece(markers))
    plain, _ = infiller.prompt(Gap("a", "b"), 100, 100)
    assert tokenizer.decode(plain, skip_special_tokens=False).replace("\uff5c", "|") == prompt
    assert sorted(infiller.ending_ids) == [tokenizer.added_ids[marker] for marker in markers]
    code = "<s>" + "".join(markers)
    spelled, _ = infiller.prompt(Gap(code, code, [(code, code)]), 1000, 1000)
    control = tokenizer.added_ids.values()
    assert [token for token in spelled if token in control] == [token for token in plain if token in control]


def test_markers_may_be_ordinary_pieces_that_merges_reach():
    markers = ["▁<PRE>", "▁<SUF>", "▁<MID>"]
    merges = list(dict.fromkeys((one[:end], one[end]) for one in markers for end in range(1, len(one))))
    tokenizer = sentencepiece([], merges)
    prefix, suffix, middle = ids = [tokenizer.token_id(marker) for marker in markers]
    assert middle in tokenizer.encode("a <MID>")
    tokens, _ = Infiller(tokenizer).prompt(Gap("a <MID>", "b"), 100, 100)
    assert [token for token in tokens if token in ids] == [prefix, suffix, middle]
    assert tokenizer.decode(tokens) == " <PRE> a <MID> <SUF>b <MID>"


def test_a_suffix_on_completions(agent):
    prefix = say("b<|fim_pad|>c")
    [choice] = agent.complete(prefix, suffix="z", extra_body={"return_token_ids": True}).choices
    prompt = agent.fetch("/detokenize", {"tokens": choice.prompt_token_ids})[1]["prompt"]
    assert (prompt, choice.text, choice.finish_reason) == (
        f"<|fim_prefix|>{prefix}<|fim_suffix|>z<|fim_middle|>",
        "b",
        "stop",
    )
    assert_refused(agent.fetch("/v1/completions", {"prompt": [1], "suffix": "z"}), 400, "as text")


def test_requests_of_llama_vim(agent):
    files = [
        {"filename": name, "text": text, "time": [1, 2]} for name, text in (("old", "x" * 5000), ("new", "y" * 64))
    ]
    common = {
        "input_extra": files,
        "id_slot": 0,
        "cache_prompt": True,
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 1000,
    }
    warming = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "samplers": [], "temperature": 0.0}
    assert agent.fetch("/infill", common | warming | {"response_fields": [""]})[:2] == (200, {})

    line = say("a\n\n    b\n  c\n    d")
    body = common | {"input_prefix": "if:\n", "prompt": line, "input_suffix": "\n", "n_predict": 128, "n_indent": 4}
    body |= {"top_k": 40, "top_p": 0.99, "samplers": ["top_k", "top_p", "infill"], "return_token_ids": True}
    fields = ["content", "truncated", "timings/cache_n", "prompt_token_ids"]
    content, is_truncated, cached, tokens = agent.fetch("/infill", body | {"response_fields": fields})[1].values()
    assert (content, is_truncated, cached >= 64) == ("a\n\n    b", True, True)
    assert agent.fetch("/detokenize", {"tokens": tokens})[1]["prompt"] == (
        f"<|repo_name|>project\n<|file_sep|>new\n{'y' * 64}<|file_sep|>current\n"
        f"<|fim_prefix|>if:\n{line}<|fim_suffix|>\n<|fim_middle|>"
    )
    events = events_of(agent.fetch("/infill", body | {"stream": True, "input_suffix": "slowly"})[1])
    assert "".join(event["content"] for event in events) == content
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]


@pytest.mark.parametrize("stream", [False, True])
def test_writing_stops_where_the_block_ends(agent, stream):
    body = {"input_prefix": say(" a\nb" + "c" * 500), "input_suffix": "slowly", "n_indent": 1, "stream": stream}
    answer = agent.fetch("/infill", body)[1]
    events = events_of(answer) if stream else [answer]
    assert ("".join(event["content"] for event in events), events[-1]["stop_type"]) == (" a", "limit")
    assert events[-1]["tokens_predicted"] < 400
    assert agent.fetch("/infill", body | {"stream": False})[1]["tokens_cached"] > 1000


def test_a_model_without_the_tokens_is_refused(server):
    assert_refused(server.fetch("/infill", {"input_prefix": "a", "input_suffix": "b"}), 400, "no fill-in-the-middle")
