import json
import shlex
import xml.etree.ElementTree
from dataclasses import replace

import pytest

from sooner.bench import runs
from sooner.bench.advice import advise
from sooner.bench.configurations import Configuration, choose_configurations, parse_config
from sooner.bench.figures import summarise
from sooner.bench.prospects import Prospects
from sooner.bench.runs import Run, Sample, interleave
from sooner.bench.workload import Task, choose_records
from sooner.cli.bench_report import _spell_advice
from sooner.sampling.params import SamplingParams
from sooner.weights.safetensors_checkpoint import SafetensorsCheckpoint

ENTRIES = [
    {"category": "letters", "prompt": "abc abc abc abc"},
    {"category": "letters", "turns": ["say xyz " * 6, "again", "once more"]},
    {"category": "$digits$ <b>", "prompt": "123 123 123", "max_tokens": 5},
    {"category": "$digits$ <b>", "messages": [{"role": "user", "content": "count"}]},
]


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text("".join(json.dumps(entry) + "\n" for entry in ENTRIES))
    return path


@pytest.fixture
def bench(sooner, model, workload):
    return lambda *flags: sooner("bench", model, workload, "--threads", 1, "--max-tokens", 21, "--ignore-eos", *flags)


def configurations_of(result):
    assert result.status == 0, result.err
    [report] = result.objects
    return {(configuration["name"], configuration["concurrency"]): configuration for configuration in report["arms"]}


def test_the_default_report_has_tables_advice_and_a_plot(bench, tmp_path):
    result = bench("--plot", tmp_path / "speed.svg", "--repeats", 1)
    assert result.status == 0
    for phrase in ("--draft ngram", "--draft-tokens 16", "8 at a time", "$digits$ <b>", "Recommended for 1 at a time"):
        assert phrase in result.out
    assert "NO" not in result.out
    assert "--draft ngram" in "".join(xml.etree.ElementTree.parse(tmp_path / "speed.svg").getroot().itertext())


def test_counts_are_exact_for_a_drafter_that_is_always_right(bench, model):
    config = f"--draft none --draft {model}:weights=auto,tree=false --draft-tokens 3"
    configurations = configurations_of(
        bench("--json", "--config", config, "--temperature", 0.9, "--category", "letters")
    )
    plain, drafted = configurations["--draft none", 1], configurations[config, 1]
    assert (plain["requests"], plain["output_tokens"], plain["tokens_per_step"]) == (4, 84, 1)
    assert (drafted["accepted_tokens"], drafted["drafted_tokens"], drafted["tokens_per_step"]) == (60, 60, 4)
    assert drafted["different_texts"] == 0
    assert drafted["cached_tokens"] > 0, "later turns find the earlier ones"
    assert drafted["speedup"]["low"] <= drafted["speedup"]["overall"] <= drafted["speedup"]["high"]


def test_every_repeat_starts_cold_on_weights_that_are_read_once(bench, monkeypatch):
    read, names = SafetensorsCheckpoint.read_runs, []
    monkeypatch.setattr(
        SafetensorsCheckpoint, "read_runs", lambda self, name, *where: names.append(name) or read(self, name, *where)
    )
    flags = ("--json", "--config", "draft=suffix draft_tokens=8", "--temperature", 1, "--repeats")
    thrice = configurations_of(bench(*flags, 3))
    assert len(names) == len(set(names)) > 0
    for key, once in configurations_of(bench(*flags, 1)).items():
        for count in ("accepted_tokens", "drafted_tokens", "cached_tokens"):
            assert once[count] == thrice[key][count]


def test_changed_text_is_reported_and_never_recommended(bench, model):
    result = bench("--json", "--config", f"draft={model} verifier=synthetic:length=3", "--seed", 7, "--temperature", 1)
    [report] = result.objects
    assert [configuration["different_texts"] > 0 for configuration in report["arms"]] == [False, True]
    assert report["advice"][0]["flags"] == "--threads 1 --draft none"
    assert report["advice"][0]["changes"] == "--draft none"
    assert [prompt["seed"] for prompt in report["prompts"]] == [7, 8, 9, 10]
    assert report["hardware"]["cores"] >= 1
    assert "sooner" in report["versions"]


def test_an_interruption_reports_the_complete_repeats(bench, monkeypatch):
    calls = iter([runs.interleave])

    def once(*arguments):
        if (call := next(calls, None)) is None:
            raise KeyboardInterrupt
        call(*arguments)

    monkeypatch.setattr("sooner.bench.comparison.interleave", once)
    result = bench("--json", "--config", "draft=ngram", "--repeats", 3)
    assert (result.status, result.objects[0]["repeats"]) == (130, 1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--config", "ngram"], "'--draft ngram'"),
        (["--config", "--draft-token 3"], "did you mean 'draft_tokens'"),
        (["--config", "--draft-tokens"], "has no value"),
        (["--config", "draft_tokens=many"], "must be a number"),
        (["--config", "draft='x"], "quotes"),
        (["--config", "draft=ngrm"], "did you mean 'ngram'"),
        (["--category", "leters"], "did you mean 'letters'"),
        (["--concurrency", 0], "concurrency"),
        (["--repeats", 0], "--repeats"),
        (["--plot", "speed.txt"], ".svg"),
        (["--plot", "no/such/folder.svg"], "cannot write"),
        (["--draft-store", "store"], "empty caches"),
        (["--url", "http://127.0.0.1:1"], "--threads"),
        (["--max-model-len", 8, "--concurrency", 1], "line "),
    ],
)
def test_refusals(bench, flags, cause):
    bench(*flags).assert_refused(cause)


def test_prompts_are_spread_over_categories_and_never_repeated(tmp_path):
    entries = [("big", f"p{n}") for n in range(50)] + [("small", "q"), ("small", "q"), ("mid", "r"), ("mid", "s")]
    path = tmp_path / "many.jsonl"
    path.write_text("".join(json.dumps({"category": name, "prompt": text}) + "\n" for name, text in entries))
    assert sorted(one.prompt for one in choose_records(path, 8)) == ["p0", "p10", "p20", "p30", "p40", "q", "r", "s"]
    assert len(choose_records(path, 1000)) == 53
    assert len(choose_records(path, 2)) == 2


def test_each_configuration_has_a_plain_twin_with_its_other_options():
    configurations = choose_configurations(
        ["weights=int8 draft=ngram concurrency=4", "--draft-tokens=2", "draft=none"], {}, []
    )
    assert [(configuration.concurrency, configuration.name) for configuration in configurations] == [
        (1, "--draft none"),
        (1, "--draft-tokens 2"),
        (4, "--draft none --weights int8"),
        (4, "--weights int8 --draft ngram"),
    ]


def test_a_name_can_be_pasted_into_a_shell():
    options = {"draft": ["my models/$(small)", "ngram:min=3,max=5"], "draft_tokens": 4}
    assert parse_config(Configuration(options).name) == options
    assert shlex.split(Configuration(options).name)[1] == "my models/$(small)"


class Scripted(Run):
    """Each turn is a request of 11 tokens: one second to the first, then these seconds."""

    def __init__(self, seconds, log=None):
        super().__init__()
        self.left, self.log = list(seconds), [] if log is None else log

    @property
    def progress(self):
        return len(self.samples) if self.left else None

    def advance(self):
        task, seconds = Task(1, "a", "", SamplingParams(), number=len(self.samples)), self.left.pop(0)
        self.samples.append(Sample(task, "same", 5, 0, 11, 1.0, seconds, 0, 0, 10))
        self.seconds += 1 + seconds
        self.log.append(self)


def results_for(configurations, *repeats):
    passes = [[Scripted(seconds) for seconds in repeat] for repeat in repeats]
    for one in passes:
        interleave(one)
    return summarise(configurations, passes)


def test_configurations_take_turns():
    log = []
    pair = [Scripted([1, 1, 1], log), Scripted([9, 9, 9], log)]
    interleave(pair)
    assert log == pair * 3


def test_figures():
    _, result = results_for([Configuration().plain, Configuration()], [[9, 9], [1, 7]], [[9, 9], [1, 1]])
    figures = result.overall
    assert figures.tokens_per_second == pytest.approx(44 / 14)
    assert (figures.speedup.low, figures.speedup.overall, figures.speedup.high) == pytest.approx((2, 40 / 14, 5))
    assert figures.decode_speedup.overall == pytest.approx(3.6)
    assert (figures.ttft_seconds, figures.tpot_seconds, figures.tpot_p99_seconds) == pytest.approx((1, 0.25, 0.682))
    assert result.categories["a"] == figures


@pytest.mark.parametrize(("tuned_seconds", "flags"), [(3.9, ""), (3, "--draft-tokens 4")])
def test_tuning_is_advised_only_for_a_clear_lead(tuned_seconds, flags):
    results = results_for(
        [Configuration().plain, Configuration(), Configuration({"draft_tokens": 4})], [[9], [4], [tuned_seconds]]
    )
    assert [advice.flags for advice in advise(results, {})] == [flags]


@pytest.mark.parametrize(("common", "flags"), [({}, "--max-batch 100"), ({"max_batch": 4}, "--max-batch 4")])
def test_advice_names_the_batch_that_was_measured(common, flags):
    configuration = Configuration(concurrency=100)
    assert [
        advice.flags for advice in advise(results_for([configuration.plain, configuration], [[9], [4]]), common)
    ] == [flags]


def test_the_defaults_are_called_so_and_a_faster_row_is_explained():
    others = [Configuration({"draft": ["ngram"]}), Configuration({"verifier": "synthetic:length=3"})]
    results = results_for([Configuration().plain, Configuration(), *others], [[9], [4.15], [4], [1]])
    verdict, ngram, synthetic = _spell_advice(*advise(results, {"threads": 1})).splitlines()
    assert verdict.endswith("): keep the defaults, apart from your own --threads 1")
    assert "--draft ngram was 3% faster, but up to 5% can be noise" in ngram
    assert "only pretends" in synthetic


def test_a_lead_that_one_repeat_lacks_is_doubted():
    results = results_for([Configuration().plain, Configuration({"draft": ["ngram"]})], [[9], [1]], [[9], [10]])
    verdict, doubt = _spell_advice(*advise(results, {"threads": 1})).splitlines()
    assert verdict.endswith("): --draft ngram, beside the other flags that you gave")
    assert "raise --repeats" in doubt


@pytest.mark.parametrize(
    ("drafters", "seconds", "can_train", "said", "unsaid"),
    [
        ("suffix, recycle", (9, 8), True, "try --draft org/small. Or train a drafter", "gained little"),
        ("suffix, recycle", (9, 8), False, "try --draft org/small.", "sooner train"),
        ("suffix, own (EAGLE-3 on [1, 2], 3 deep)", (9, 8), True, "`sooner train 'my model' --data", "org/small"),
        ("suffix", (0.5, 0.5), True, "reading the prompts", "org/small"),
        ("suffix", (9, 3), True, None, None),
        ("none", (9, 9), True, None, None),
    ],
)
def test_a_better_drafter_is_suggested_where_it_could_help(drafters, seconds, can_train, said, unsaid):
    plain, auto = results_for([Configuration().plain, Configuration()], [[one] for one in seconds])
    results = [plain, replace(auto, settings=f"model; drafters: {drafters}")]
    suggestion = Prospects("my model", can_train, "org/small").suggest(results)
    assert (said in suggestion and unsaid not in suggestion) if said else suggestion is None
