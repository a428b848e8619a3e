import pytest
import torch
import transformers

from sooner import OptionError
from sooner.compat import Speculative
from support.architectures import greedy, tiny_module

IDS = torch.tensor([list(b"a prompt")])


@pytest.fixture(scope="module")
def model():
    return tiny_module("gpt2")


class Recorder(transformers.LogitsProcessor):
    def __init__(self):
        self.lengths = []

    def __call__(self, input_ids, scores):
        self.lengths.append(input_ids.shape[1])
        return scores


class EndsEven(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return (input_ids[:, -1] % 2 == 0) & (input_ids.shape[1] > 14)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"sequence_bias": [[[258], 50.0]], "min_new_tokens": 7},
        {"stopping_criteria": [EndsEven()]},
        {"do_sample": True, "top_k": 1},
        {"prefix_allowed_tokens_fn": lambda row, ids: [10 * row + 1, 10 * row + 2, 50]},
    ],
)
def test_it_gives_what_generate_gives(model, options):
    batch = {"input_ids": torch.tensor([list(b"a prompt"), [256] * 3 + list(b"short")])}
    batch["attention_mask"] = (batch["input_ids"] != 256).long()
    speculative = Speculative(draft=model, draft_tokens=5)
    for inputs in ({"input_ids": IDS}, batch):
        expected = model.generate(**inputs, max_new_tokens=25, **options)
        assert torch.equal(
            model.generate(**inputs, max_new_tokens=25, custom_generate=speculative, **options), expected
        )


def test_it_saves_passes_and_shows_processors_only_real_text(model):
    speculative, recorder, passes = Speculative(draft_tokens=8), Recorder(), []
    model.generate(IDS, max_new_tokens=30, custom_generate=speculative)
    with model.register_forward_hook(lambda *_: passes.append(1)):
        result = model.generate(
            IDS,
            max_new_tokens=30,
            custom_generate=speculative,
            logits_processor=[recorder],
            return_dict_in_generate=True,
        )
    assert result.sequences[0, 8:].tolist() == greedy(model, IDS[0].tolist(), 30)
    assert len(passes) < 15
    assert recorder.lengths == list(range(8, 38))


def test_sampling_follows_the_seed_of_torch_and_streams(model):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    texts = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        speculative = Speculative(streamer=(streamer := Streamer()))
        texts.append(model.generate(IDS, max_new_tokens=12, do_sample=True, custom_generate=speculative)[0].tolist())
        assert streamer.pop() is None
        assert torch.cat([part.view(-1) for part in streamer]).tolist() == texts[-1]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"output_scores": True, "return_dict_in_generate": True}])
def test_what_it_cannot_do_is_refused_by_name(model, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        model.generate(IDS, max_new_tokens=3, custom_generate=Speculative(), **options)


def test_guidance_follows_one_prompt(model):
    options = {"max_new_tokens": 9, "guidance_scale": 1.5}
    assert torch.equal(model.generate(IDS, custom_generate=Speculative(), **options), model.generate(IDS, **options))
    with pytest.raises(OptionError, match="guidance_scale"):
        model.generate(IDS.repeat(2, 1), custom_generate=Speculative(), **options)
