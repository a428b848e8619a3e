import pytest

from sooner import LLM, SamplingParams
from sooner.errors import ModelError
from sooner.models.registry import families
from sooner.models.sources import inspect_model, read_rules
from sooner.options import Options
from support.gguf_models import FIXED, convert, save
from support.tiny import CHAT_TEMPLATE, save_tiny_model

GO_TEMPLATE = b"<|im_start|>user\n{{ .Prompt }}<|im_end|>"
QUESTION = {"role": "user", "content": "Hi"}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def files(model, tmp_path_factory):
    """With and without a chat template."""
    metadata, tensors = convert(model)
    folder = tmp_path_factory.mktemp("gguf")
    chat = save(folder / "chat.gguf", metadata | {"general.sampling.top_k": 7, "general.sampling.temp": 0.1}, tensors)
    del metadata["tokenizer.chat_template"]
    return chat.read_bytes(), save(folder / "base.gguf", metadata, tensors).read_bytes()


def inspect(name, **options):
    return inspect_model(name, "auto", Options.from_keywords(options))


def test_names_that_share_weights_keep_their_own_settings(stores, files):
    stops = ["<|im_start|>", "<|im_start|>user", "END"]
    params = {"temperature": 0.6, "repeat_penalty": 1.1, "num_predict": 9, "stop": stops, "num_ctx": 8, "mirostat": 0}
    blob = stores.pull("library/tiny/1m", model=files[0], template=GO_TEMPLATE, params={"num_predict": -1})
    stores.pull("me/mario/latest", made_from="tiny:1m", model=files[0], template=GO_TEMPLATE, params=params)
    mario = inspect("me/mario:latest")
    assert mario.name == "me/mario:latest"
    assert mario.defaults.sampling == {"temperature": 0.6, "top_k": 7, "repetition_penalty": 1.1, "max_tokens": 9}
    rules = read_rules(mario)
    assert (rules.stop_strings, rules.stop_token_ids) == (("<|im_start|>", "END"), (257,))
    assert 258 in rules.eos_token_ids
    for plain in (inspect("tiny:1m"), inspect(blob)):
        assert (plain.name, plain.defaults.sampling) == ("tiny:1m", {"temperature": 0.1, "top_k": 7})


@pytest.mark.parametrize(
    "params", [{"typical_p": 0.5}, {"repeat_last_n": 64, "repeat_penalty": 1.1}, {"novel": 1}, {"top_p": "high"}]
)
def test_parameters_that_cannot_be_honoured_are_refused_by_name(stores, files, params):
    stores.pull("library/tiny/1m", model=files[0], params=params)
    name = next(iter(params))
    with pytest.raises(ModelError, match=f"tiny:1m: in its Modelfile, {name}.*; set ignore_settings={name} "):
        inspect("tiny:1m")
    assert name not in inspect("tiny:1m", ignore_settings=[name]).defaults.sampling


def test_the_system_prompt_and_the_messages_open_each_chat(stores, files):
    example = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me!"}]
    plain = inspect(stores.pull("library/mario/1m", model=files[0], system=b"Be Mario.", messages=example)).tokenizer
    mario, luigi = ({"role": "system", "content": f"Be {name}."} for name in ("Mario", "Luigi"))
    tokenizer = inspect("mario:1m").tokenizer
    for one in (tokenizer, tokenizer.with_template(CHAT_TEMPLATE)):
        assert one.encode_chat([QUESTION]) == plain.encode_chat([mario, *example, QUESTION])
        assert one.encode_chat([luigi, QUESTION]) == plain.encode_chat([luigi, *example, QUESTION])
    without = inspect("mario:1m", ignore_settings=["system"]).tokenizer
    assert without.encode_chat([QUESTION]) == plain.encode_chat([*example, QUESTION])


def test_a_go_template_is_refused_where_the_files_own_cannot_stand_in(stores, files):
    stores.pull("library/tiny/1m", model=files[0], template=GO_TEMPLATE)
    stores.pull("library/base/1m", model=files[1], template=b"{{ .Prompt }}")
    stores.pull("library/changed/1m", made_from="tiny:1m", model=files[0], template=b"Q: {{ .Prompt }} A:")
    stores.pull("library/go/1m", model=files[1], template=GO_TEMPLATE)
    stores.pull("library/rendered/1m", model=files[1], config={"renderer": "qwen3.5"})
    assert (inspect("tiny:1m").tokenizer.has_chat_template, inspect("base:1m").tokenizer.has_chat_template) == (1, 0)
    for name, cause in [("changed:1m", "own TEMPLATE"), ("go:1m", "only in Ollama's"), ("rendered:1m", "only in")]:
        with pytest.raises(ModelError, match=f"{cause}.*; give a Jinja one as chat_template"):
            inspect(name)
        assert (
            inspect(name, chat_template=CHAT_TEMPLATE).name == inspect(name, ignore_settings=["template"]).name == name
        )


def test_gguf_and_safetensors_draft_for_each_other(stores, files, model):
    stores.pull("library/tiny/1m", model=files[0], params={"seed": 1})  # A draft's settings do not matter.
    for target, draft in [
        (model, "tiny:1m:weights=float32,tree=false"),
        ("tiny:1m", f"{model}:weights=float32,tree=false"),
    ]:
        options = {"threads": 1, "kv_cache_gb": 0.01, "draft_tokens": 3, "ignore_settings": ["seed"]}
        with LLM(target, draft=["none", draft], **options) as llm:
            [reply] = llm.chat([QUESTION], GREEDY)
        assert reply.stats.tokens_per_step > 2.5


GEMMA4_TURNS = (
    "<|turn>system\nS<turn|>\n<|turn>user\nQ<turn|>\n<|turn>model\nA<turn|>\n<|turn>user\nR<turn|>\n<|turn>model\n"
)
STAND_INS = [
    (
        ("gemma3_text", 0, {"template": b"<start_of_turn>user\n{{ .Prompt }}"}),
        "<start_of_turn>user\nS\n\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
        "<start_of_turn>user\nR<end_of_turn>\n<start_of_turn>model\n",
    ),
    (("gemma4_text", 0, {"config": {"renderer": "gemma4"}}), GEMMA4_TURNS),
    (("gemma4_text", 1, {"config": {"renderer": "gemma4"}}), f"{GEMMA4_TURNS}<|channel>thought\n<channel|>"),
    (
        ("gpt_oss", 0, {"template": b"<|start|>system<|message|>{{ .System }}"}),
        "every message.<|end|><|start|>developer<|message|># Instructions\n\nS\n\n<|end|>"
        "<|start|>user<|message|>Q<|end|>"
        "<|start|>assistant<|channel|>final<|message|>A<|end|><|start|>user<|message|>R<|end|><|start|>assistant",
    ),
]


@pytest.mark.parametrize(("pulled", "expected"), STAND_INS)
def test_ollamas_own_files_get_their_familys_template(stores, tmp_path, pulled, expected):
    kind, sample, layers = pulled
    save_tiny_model(tmp_path / "hf", kind, **[*families()[kind][0].samples.values()][sample] | FIXED.get(kind, {}))
    metadata, tensors = convert(tmp_path / "hf")
    del metadata["tokenizer.chat_template"]
    if kind == "gemma3_text":
        metadata |= {"tokenizer.ggml.add_padding_token": False, "gemma3.final_logit_softcapping": 30.0}
    stores.pull("library/own/1m", model=save(tmp_path / "own.gguf", metadata, tensors).read_bytes(), **layers)
    source = inspect("own:1m")
    roles = zip(("system", "user", "assistant", "user"), "SQAR", strict=True)
    tokens = source.tokenizer.encode_chat([{"role": role, "content": text} for role, text in roles])
    assert source.tokenizer.decode(tokens).endswith(expected)
    assert kind != "gemma3_text" or source.architecture.config.get("final_logit_softcapping") is None
