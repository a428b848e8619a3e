"""A broken drafter still gives the right text, so these tests count what was accepted."""

import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from sooner.drafters.neural.draft_model import DraftModel
from sooner.sampling.params import SamplingParams
from support.decoders import load_decoder, random_tokens
from support.engines import Oracle
from support.tiny import VOCAB_SIZE, save_tiny_model

PROMPT = random_tokens(random.Random(0), 300)
GREEDY = SamplingParams(temperature=0, seed=0, max_tokens=41)
SAMPLED = replace(GREEDY, temperature=1.0, top_p=0.95)


def draft_model(folder, weights="auto"):
    return DraftModel(load_decoder(folder, weights))


def counts(reply):
    return reply.stats.steps, reply.stats.drafted_tokens, reply.stats.accepted_tokens


def test_metrics(tiny_rig):
    jobs = [(PROMPT[:9], GREEDY)]
    plain = tiny_rig().run(jobs)
    [perfect] = tiny_rig(Oracle(plain), draft_tokens=4).run(jobs)
    [useless] = tiny_rig(Oracle(plain, shift=1), draft_tokens=4).run(jobs)
    assert [reply.stats.tokens_per_step for reply in (*plain, perfect, useless)] == [1, 5, 1]
    assert counts(perfect) == (8, 32, 32)
    assert counts(useless) == (40, 36 * 4 + 3 + 2 + 1, 0)
    assert perfect.stats.accepted_by == {"Oracle": 32}


def test_speculation_is_off_for_one_request_of_a_batch(tiny_rig):
    jobs = [(PROMPT[:9], replace(GREEDY, speculate=False)), (PROMPT[:9], GREEDY)]
    off, on = tiny_rig(Oracle(tiny_rig().run(jobs)), draft_tokens=4).run(jobs)
    assert off.token_ids == on.token_ids
    assert (counts(off), counts(on)) == ((40, 0, 0), (8, 32, 32))


def test_salts_partition_the_prefix_cache(tiny_rig):
    jobs = [(PROMPT, replace(GREEDY, cache_salt=salt, max_tokens=1)) for salt in (None, "a", "b", "a", None, "")]
    assert [reply.stats.cached_tokens for reply in tiny_rig().run_alone(jobs)] == [0, 0, 0, 288, 288, 0]


@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_a_model_always_guesses_its_own_draw(tiny_rig, tiny_folder, params):
    [single] = tiny_rig(draft_model(tiny_folder), draft_tokens=1).run([(PROMPT, params)])
    assert counts(single) == (20, 20, 20)
    rig = tiny_rig(draft_model(tiny_folder), draft_tokens=24)
    request = rig.add(PROMPT, params)
    rig.drain()
    guessed = "".join("x" if piece.drafter else "." for piece in request.pieces)
    assert ".." not in guessed[:-1]
    assert request.stats.tokens_per_step > 3


@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_hits_and_chunks_leave_a_draft_models_acceptance_alone(tiny_rig, tiny_folder, params):
    def rig(**options):
        return tiny_rig(draft_model(tiny_folder, "int8"), draft_tokens=8, **options)

    job = (PROMPT, params)
    cold, warm = rig().run_alone([job, job])
    _, after_undrafted = rig().run_alone([(PROMPT, replace(params, speculate=False)), job])
    # The second prompt takes over pages that the draft model filled for the first.
    *_, after_eviction = rig(pages=24).run_alone([(PROMPT[::-1], params), (PROMPT, replace(params, max_tokens=1)), job])
    chunked = [rig(chunk_size=size).run([job])[0] for size in (7, 16, 8192)]
    assert cold.stats.tokens_per_step > 2
    assert {reply.stats.cached_tokens for reply in (warm, after_undrafted, after_eviction)} == {288}
    assert {counts(reply) for reply in (warm, after_undrafted, after_eviction, *chunked)} == {counts(cold)}


def test_a_draft_model_recovers_from_preemption(tiny_rig, tiny_folder):
    jobs = [(PROMPT[seed : seed + 20], replace(SAMPLED, seed=seed)) for seed in range(4)]
    replies = tiny_rig(draft_model(tiny_folder), draft_tokens=1, pages=8).run(jobs)
    assert any(reply.stats.preemptions for reply in replies)
    assert all(reply.stats.accepted_tokens == reply.stats.drafted_tokens > 10 for reply in replies)


def test_a_draft_models_shorter_context_does_not_limit_the_target(tiny_rig, tiny_folder, monkeypatch, caplog):
    monkeypatch.setattr("sooner.speculation.fault_isolation.TRIAL_STEPS", 8)
    short = load_decoder(tiny_folder)
    short.max_positions = 64
    jobs = [(PROMPT[:length], replace(GREEDY, seed=length)) for length in (50, 100)]
    rig = tiny_rig(DraftModel(short), draft_tokens=4)
    crossing, beyond = rig.run(jobs)
    assert [crossing.token_ids, beyond.token_ids] == [reply.token_ids for reply in tiny_rig().run(jobs)]
    assert crossing.stats.accepted_tokens > 0
    assert beyond.stats.drafted_tokens == rig.faults == 0
    tiny_rig(DraftModel(short), draft_tokens=4).run(jobs[1:])
    assert "never guesses right" not in caplog.text


@pytest.mark.parametrize("padded_one", ["target", "draft"])
def test_vocabularies_padded_differently(tiny_rig, tmp_path, padded_one):
    exact, padded = tmp_path / "exact", tmp_path / "padded"
    save_tiny_model(exact)
    save_tiny_model(padded, vocab_size=VOCAB_SIZE + 61)
    tensors = load_file(exact / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):  # The padding is live, so that it does get drawn.
        tensors[name] = torch.cat([tensors[name], -tensors[name][:61]])
    save_file(tensors, padded / "model.safetensors")
    target, draft = (padded, exact) if padded_one == "target" else (exact, padded)

    jobs = [(PROMPT[:40], SAMPLED)]
    rig = tiny_rig(draft_model(draft), model=load_decoder(target), draft_tokens=4)
    [reply], [plain] = rig.run(jobs), tiny_rig(model=load_decoder(target)).run(jobs)
    assert reply.token_ids == plain.token_ids
    assert (max(reply.token_ids) >= VOCAB_SIZE) == (padded_one == "target")
    assert reply.stats.accepted_tokens > 5
    assert rig.faults == 0
