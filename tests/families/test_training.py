"""`sooner train` and the drafter that it makes, on each family."""

import copy
import json
import random
import shutil

from sooner import SamplingParams
from sooner.cli.main import execute
from support.learned import load

GREEDY = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=0)


def save_predictable(sample, folder):
    """With a large embedding, a token follows mostly from the one before it, which a tiny drafter can learn."""
    model = copy.deepcopy(sample.reference).requires_grad_(False)
    model.get_input_embeddings().weight.mul_(40)
    if hasattr(model.config, "final_logit_softcapping"):  # Such logits would all lie at the cap.
        model.config.final_logit_softcapping = None
    model.save_pretrained(shutil.copytree(sample.folder, folder))
    return folder


def test_a_trained_drafter_is_accepted_and_leaves_the_text_alone(sample, tmp_path, monkeypatch):
    monkeypatch.setattr("sooner.train.report.plot_curves", lambda *_: None)
    target = save_predictable(sample, tmp_path / "target")
    rng = random.Random(0)
    prompts = ["".join(rng.choices("abcdefgh", k=4)) + rng.choice("?!.") for _ in range(40)]
    records = [{"prompt": prompt} for prompt in prompts] + [{"prompt": "long" * 80, "response": "recorded" * 20}]
    (data := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = ["--raw", "--max-tokens", 16, "--temperature", 0, "--epochs", 4, "--threads", 1]
    flags += ["--batch-tokens", 128, "--learning-rate", 0.02, "--kv-cache-gb", 0.05]
    assert execute([*map(str, ["train", target, "--data", data, "--out", tmp_path / "out", *flags])]) == 0

    plain, drafted = (load(target, *one).generate(prompts[:8], GREEDY) for one in ([], [tmp_path / "out"]))
    assert [(one.token_ids, one.logprobs) for one in drafted] == [(one.token_ids, one.logprobs) for one in plain]
    # Chance would pass one guess in ten steps.
    assert sum(one.stats.accepted_tokens for one in drafted) > 0.4 * sum(one.stats.steps for one in drafted)
