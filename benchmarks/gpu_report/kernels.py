"""Part 1: each kernel against `reference`, which runs on the CPU."""

import random
from collections.abc import Iterator
from functools import partial

import torch

from gpu_report import shapes, sized, trials
from gpu_report.loading import gpu, lay_out, random_tokens, text_segment, tree_segment, unload
from gpu_report.lockstep import Lockstep
from gpu_report.results import Case, Result, check
from gpu_report.shapes import Config
from sooner.backends.base import Backend
from sooner.cache.paging import StateUse
from sooner.models import gpu_check
from sooner.models.base import KeptPath
from sooner.models.decoder import Decoder
from sooner.sampling.device import DeviceSampler
from sooner.sampling.sampler import Draw, Sampler
from sooner.tree import DraftTree

_PROMPT, _NODES, _OTHER_PROMPT = sized((300, 16, 40), (3, 3, 0))
"""The first is longer than a run of attention, the windows and the indexer's budget."""
_SHORTENED = sized({"sliding_window": 100, "indexer_budget": 128}, {})
_VOCABULARY, _REFERENCE_BYTES = sized(8192, 128), 1.5e9
_PRODUCT_ROWS = sized((1, 16, 17, 64, 130, 512, 2100), (1, 3))
_REHEARSED_LAYOUTS = ("int4", "Q6_K")


def cases() -> list[Case]:
    layouts = {name: trials.LAYOUTS[name] for name in sized(trials.LAYOUTS, _REHEARSED_LAYOUTS)}
    return [
        Case("Sampler", "against the CPU's", _sample, load_sampler),
        *(
            Case(name, "products", partial(_multiply, layout), partial(trials.products_pass, layout))
            for name, layout in layouts.items()
        ),
        Case("Drafters and n-grams", "their own operations", _run_others, trials.others_pass),
        *(
            Case(name, "each operation", partial(_run_family, config), partial(_load_trimmed, config))
            for name, config in shapes.families().items()
        ),
        *(
            Case(name, "the start-up check", partial(_check_at_start, config), partial(_find_fault, config))
            for name, config in list(shapes.MODELS.items())[: sized(None, 1)]
        ),
    ]


def load_family(config: Config, backend: Backend, weights: str = "auto") -> Decoder:
    decoder = Decoder(lay_out(config, weights), backend)
    decoder.allocate(trials.PAGES)
    decoder.allocate_states(2)
    return decoder


def load_sampler(backend: Backend) -> None:
    _use_sampler(backend, _logits())


def _use_sampler(backend: Backend, logits: torch.Tensor) -> dict[str, object]:
    """Rows 0 and 1 have one possible token each, so a guess of the first must pass."""
    sampler, logits, draws = DeviceSampler(backend.guesses), logits.to(backend.device), _draws(len(logits))
    [first], proposals = sampler.sample_ahead(logits, draws[:1], logits.shape[1])
    sampler.rank_ahead(logits, draws, 3, 1.25)
    drawn, chain = sampler.draw(logits, draws), DraftTree.chain(sampler.reveal()[0][-1 - first :][:1])
    chain.proposals[-1] = proposals[0]
    return {
        "drawn": drawn,
        "ranked": [tokens for tokens, _ in sampler.rank(logits, draws, 4, 1.25)],
        "walked": sampler.walk(logits, [chain], draws[:2]),
        "judged by rejection": sampler.reject(logits, [chain], draws[:2], [0.5, 0.5]),
    }


def _logits() -> torch.Tensor:
    return 3 * torch.randn(sized((32, 151936), (3, 128)), generator=torch.Generator().manual_seed(0))


def _draws(rows: int) -> list[Draw]:
    ways = [
        {"top_k": 1},
        {"top_k": 1},
        {"top_k": 20, "top_p": 0.9},
        {"temperature": 0.0},
        {"min_p": 0.1},
        {"top_p": 0.8},
        {},
    ]
    keys = random.Random(0)
    return [Draw(row, 0.8, key=keys.getrandbits(64))._replace(**ways[row % len(ways)]) for row in range(rows)]


def _sample() -> Iterator[Result]:
    logits, cpu = _logits(), Sampler()
    drawn, ranked = cpu.draw(logits, draws := _draws(len(logits))), cpu.rank(logits, draws, 4, 1.25)
    expected = {"drawn": drawn, "ranked": [tokens for tokens, _ in ranked]}
    wrong = [name for name, ours in _use_sampler(gpu(), logits).items() if ours != expected.get(name, [(0, drawn[1])])]
    yield check(not wrong, f"other tokens are {', '.join(wrong)}" if wrong else f"{len(draws)} draws agree")


def _multiply(layout: trials.Layout) -> Iterator[Result]:
    lockstep, x = Lockstep(gpu()), torch.randn(max(_PRODUCT_ROWS), trials.WIDTH, generator=torch.Generator())
    passes, firsts = [trials.products_pass(layout, backend) for backend in (lockstep.ours, lockstep.theirs)], {}
    with layout.tiles_in_use():
        for rows in _PRODUCT_ROWS:
            segments = [text_segment(range(trials.PAGES), 0, [row % 32 for row in range(rows)])]
            ours, _ = (run(segments, x[:rows].clone()) for run in passes)
            firsts[rows] = torch.cat([result[0] for result in ours])
    yield lockstep.verdict()
    if others := [rows for rows, first in firsts.items() if not torch.equal(first, firsts[1])]:
        yield check(False, f"a row has other bits among {others} rows than alone")


def _run_others() -> Iterator[Result]:
    lockstep, rows = Lockstep(gpu()), 2 * trials.BLOCK_ROWS
    x = torch.randn(rows, trials.WIDTH, generator=torch.Generator())
    for backend in (lockstep.ours, lockstep.theirs):
        trials.others_pass(backend)([text_segment(range(trials.PAGES), 0, [0] * rows)], x.clone())
    yield lockstep.verdict()


def _trimmed(config: Config) -> Config:
    """So that the reference takes seconds."""
    config = config | _SHORTENED | dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), _VOCABULARY)
    while (share := (layout := lay_out(config)).expert_share) and layout.bytes > _REFERENCE_BYTES:
        if share.experts < 4 * share.chosen:
            break
        config |= dict.fromkeys(("num_experts", "num_local_experts"), share.experts // 2)
    return config


def _load_trimmed(config: Config, backend: Backend) -> None:
    load_family(_trimmed(config), Lockstep(backend).ours)


def _run_family(config: Config) -> Iterator[Result]:
    """A prompt, then a tree, and a token after the tree's last path, beside another prompt."""
    unload()
    config, lockstep = _trimmed(config), Lockstep(gpu())
    models = [load_family(config, backend) for backend in (lockstep.ours, lockstep.theirs)]
    pages, tokens = random.Random(0).sample(range(trials.PAGES), 64), partial(random_tokens, config)
    tree, path = tree_segment(pages, _PROMPT, tokens(_NODES, 1)), [_NODES - 1]
    while (parent := tree.parents[path[0]]) > 0:
        path.insert(0, parent)
    last = [text_segment(pages, _PROMPT + 1 + len(path), tokens(1, 2))]
    last += [text_segment(pages[32:], 0, tokens(_OTHER_PROMPT, 3), slot=1)] if _OTHER_PROMPT else []
    for segments in ([text_segment(pages, 0, tokens(_PROMPT), outputs=2)], [tree], last):
        for model in models:
            model.forward(segments)
            if segments[0] is tree:
                model.keep([KeptPath(pages, _PROMPT + 1, [node - 1 for node in path], (), StateUse(0, len(path)))])
    yield lockstep.verdict()


def _find_fault(config: Config, backend: Backend) -> str | None:
    return gpu_check.find_fault(backend, lay_out(config))


def _check_at_start(config: Config) -> Iterator[Result]:
    fault = _find_fault(config, gpu())
    yield check(not fault, f"`reference` would run instead, since {fault}" if fault else "the kernels are taken")
