"""A grammar's cost falls on its own request."""

import json
import re
from dataclasses import replace

import psutil
import pytest

from sooner import LLM, DraftTree, RequestError, SamplingParams
from sooner.sampling import grammar_hosts
from sooner.system.helper import Helper
from support.engines import Adversary, Oracle
from support.servers import is_gone, wait_until
from support.tiny import EOS_TOKEN_ID

PROMPT = list(b"Once")
FREE = SamplingParams(seed=0, max_tokens=8, ignore_eos=True)
BILLION_LETTERS = "((a{999}){999}){999}"


def shaped(seed=1, max_tokens=30, **structure):
    return SamplingParams(seed=seed, max_tokens=max_tokens, structured_outputs=structure)


LETTERS = shaped(regex="[a-z]{20}")


@pytest.fixture
def rig(tiny_rig):
    made = []
    yield lambda *drafters, **options: made.append(tiny_rig(*drafters, eos=[EOS_TOKEN_ID], **options)) or made[-1]
    for one in made:
        one.engine.close()


@pytest.fixture
def asked(monkeypatch):
    """The methods that helpers are asked for."""
    methods, ask = [], Helper.ask
    monkeypatch.setattr(Helper, "ask", lambda self, method, *rest: methods.append(method) or ask(self, method, *rest))
    return methods


def helper_of(request):
    helper = request.policy.grammar.host._helper
    return psutil.Process(helper._pid)


@pytest.mark.parametrize("stage", ["mask", "guesses", "walk"])
def test_others_go_on_while_a_mask_is_late(rig, monkeypatch, stage):
    plain = rig().run([(PROMPT, LETTERS), (PROMPT, FREE)])
    engine = rig(Oracle(plain), draft_tokens=3)
    late = engine.add(PROMPT, LETTERS)
    engine.step()
    helper = helper_of(late)
    owner, name = {
        "mask": (engine.engine.scheduler, "schedule"),
        "guesses": (engine.engine.speculator, "propose"),
        "walk": (engine.verifier, "verify"),
    }[stage]
    original = getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *arguments: helper.suspend() or original(*arguments))
        engine.step()
    written = len(late.tokens)
    other = engine.add(PROMPT, FREE)
    for _ in range(FREE.max_tokens):
        engine.step()
    assert other.reply.token_ids == plain[1].token_ids
    assert (late.reply, len(late.tokens)) == (None, written)
    assert not late.policy.grammar.takes_guesses
    helper.resume()
    engine.drain()
    assert (late.reply.token_ids, late.reply.error) == (plain[0].token_ids, None)


def test_a_long_forced_run_is_worked_out_once(rig, asked):
    array = {"type": "array", "items": {"const": 0}, "minItems": 7000}
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}, "b": array}, "required": ["a", "b"]}
    jobs = [(PROMPT, shaped(json=schema, max_tokens=400))]
    [plain] = rig().run(jobs)
    assert re.fullmatch(r'\{"a": (true|false), "b": \[(0, )+0?,?', plain.text)
    assert asked.count("advance") < 5
    asked.clear()
    [reply] = rig(Oracle([plain], shift=1), draft_tokens=16).run(jobs)
    assert reply.token_ids == plain.token_ids
    assert reply.stats.steps < 30
    assert asked.count("advance") < 10


def test_an_ambiguous_grammar_loses_its_guesses_and_its_priority(smollm_folder):
    params = replace(shaped(grammar='root ::= e\ne ::= e e | e " " e | [a-z]', max_tokens=200), min_tokens=200)
    with LLM(smollm_folder, threads=1, kv_cache_gb=0.05, draft_tokens=4) as llm:
        engine = llm._engine
        engine.add(request := engine.prepare(llm.tokenizer.encode("Once upon a time"), params))
        while helper_of(request).nice() == psutil.Process().nice() and len(request.tokens) < 100:
            engine.step()
        assert helper_of(request).nice() > psutil.Process().nice()
        assert not request.policy.grammar.takes_guesses


@pytest.mark.parametrize(
    ("structure", "text", "error"),
    [
        ({"regex": "(x|y)a{60000}"}, "[xy]a{29}", None),
        (
            {"grammar": "start: /[a-z]{5}/ (" + "|".join(f'"{number}"' for number in range(2500)) + ")"},
            "[a-z]{4,5}",
            "max is 2000",
        ),
        ({"regex": f"[xy][12][34]{BILLION_LETTERS}"}, "[xy][12][34]", "160 MiB"),
    ],
    ids=["lexer", "parser", "memory"],
)
def test_a_grammar_fails_alone_and_at_the_same_token_with_any_guesses(rig, structure, text, error):
    jobs = [(PROMPT, shaped(**structure)), (PROMPT, replace(LETTERS, seed=2)), (PROMPT, FREE)]
    plain = rig().run(jobs)
    assert re.fullmatch(text, plain[0].text)
    assert error in plain[0].error if error else not plain[0].error
    assert [(len(reply.token_ids), reply.error) for reply in plain[1:]] == [(21, None), (8, None)]
    guessed = rig(Adversary(plain), Oracle(plain), draft_tokens=16).run(jobs)
    assert [(reply.text, reply.error) for reply in guessed] == [(reply.text, reply.error) for reply in plain]


def test_a_wrong_guess_that_blows_up_fails_nothing(rig):
    class Reckless(Oracle):
        def draft(self, contexts):
            return [DraftTree.chain(list(b"!1a"), 0.99) for _ in contexts]

    params = shaped(regex=f"[xy](![12][3a]{BILLION_LETTERS}|[b-z]{{9}})")
    jobs = [(PROMPT, replace(params, logit_bias={ord("!"): -100}))]
    engine = rig(Reckless([]), draft_tokens=8)
    request = engine.add(*jobs[0])
    first = helper_of(request)
    engine.drain()
    assert (request.reply.text, request.reply.error) == (rig().run(jobs)[0].text, None)
    assert wait_until(lambda: not first.is_running())


@pytest.mark.parametrize("victim", ["branch", "trunk"])
def test_answers_survive_a_killed_helper(rig, victim):
    jobs = [(PROMPT, replace(LETTERS, seed=seed)) for seed in range(3)]
    engine = rig()
    plain = engine.run(jobs)
    requests = [engine.add(*job) for job in jobs]
    for _ in range(5):
        engine.step()
    helper = helper_of(requests[0])
    if victim == "trunk":
        (trunk := helper.parent()).kill()
        wait_until(lambda: trunk.status() == psutil.STATUS_ZOMBIE)
    helper.kill()
    engine.drain()
    assert [request.reply.token_ids for request in requests] == [reply.token_ids for reply in plain]


def test_a_grammar_is_compiled_once_for_each_salt(tiny_folder, asked):
    with LLM(tiny_folder, threads=1, kv_cache_gb=0.01) as llm:
        replies = llm.generate(["a", "b"], replace(LETTERS, n=8))
        assert all(re.fullmatch("[a-z]{20}", reply.text) for reply in replies)
        assert asked.count("compile") == 1
        llm.generate("a", replace(LETTERS, cache_salt="another"))
        assert asked.count("compile") == 2


def test_many_grammars_need_few_processes(rig):
    engine = rig(max_batch=2)
    requests = [engine.add(PROMPT, shaped(regex=f"[ab]{{3}}{number}")) for number in range(30)]
    trunk = helper_of(requests[-1]).parent()
    assert wait_until(lambda: len(trunk.children()) == grammar_hosts.MOST_IDLE)
    engine.drain()
    assert [request.reply.text[3:] for request in requests] == list(map(str, range(30)))


def test_thousands_of_questions_are_a_choice(rig):
    questions = [f"Is it {number}?" for number in range(5000)]
    [reply] = rig().run([(PROMPT, shaped(choice=questions))])
    assert (reply.text in questions, reply.error) == (True, None)


@pytest.mark.parametrize("choice", ["", 'a "b"\\\n', "é😀"])
def test_a_choice_is_literal(rig, choice):
    assert rig().run([(PROMPT, shaped(choice=[choice]))])[0].text == choice


def test_a_costly_grammar_is_refused_once(rig, asked):
    links = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(7000)}
    schema = json.dumps({"$ref": "#/$defs/0", "$defs": links | {"7000": {"type": "null"}}})
    engine = rig()
    for _ in range(2):
        with pytest.raises(RequestError, match="too deep or too costly"):
            engine.add(PROMPT, shaped(json=schema))
    assert asked.count("compile") == 1


def test_no_helper_outlives_a_closed_llm(tiny_folder):
    before = set(psutil.Process().children(recursive=True))
    with LLM(tiny_folder, threads=1, kv_cache_gb=0.01) as llm:
        llm.chat([{"role": "user", "content": "Hi"}], LETTERS)
        helpers = set(psutil.Process().children(recursive=True)) - before
        assert len(helpers) >= 2
    assert wait_until(lambda: all(map(is_gone, helpers)))
