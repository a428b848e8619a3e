"""Compiles the kernels that real models launch, without a GPU: `compile_kernels.py ARCHITECTURE...`. Prints JSON.

Every family in bfloat16 is compiled for every architecture. Of what other types and layouts add, each architecture
takes an eighth, unless SOONER_COMPILE_ALL is set. Then the rarer layouts take every tile too.
"""

import gc
import json
import os
import sys
from functools import partial

from gpu_report import kernels, shapes, trials
from gpu_report.loading import load_engine, text_segment, tree_segment, with_layers
from gpu_report.random_models import STORED
from gpu_report.specialisations import CARDS, Collector, inspect

from sooner.cache.paging import StateUse
from sooner.models.base import KeptPath

IS_WHOLE = bool(os.environ.get("SOONER_COMPILE_ALL"))


def launched_by(card, jobs):
    collector = Collector(card)
    with collector.collecting() as backend:
        for job in jobs:
            job(backend)
    return collector.launches


def launched_late(card, config):
    """By batches, and not by loading."""
    collector, pages = Collector(card), range(trials.PAGES)
    with collector.collecting() as backend:
        model = kernels.load_family(config, backend)
        loaded = set(collector.launches)
        for rows in (1, 17, 100, 600, 4000):
            model.forward([text_segment(pages, 7, [0] * rows, outputs=rows % 1000)])
        model.forward([tree_segment(pages, 300, [0] * 16), text_segment(pages[64:], 0, [0], slot=1)])
        model.keep([KeptPath(pages, 301, [1], (), StateUse(0, 1))])
    return sorted(collector.launches.keys() - loaded)


def compile_for(card):
    families = [config for config in shapes.families().values() if STORED not in config]
    launches = launched_by(
        card,
        [
            *(partial(kernels.load_family, config) for config in families),
            partial(load_engine, shapes.RECURRENT, {"draft": "mtp:weights=auto", "kv_cache_gb": 1}),
            trials.others_pass,
            kernels.load_sampler,
        ],
    )
    layouts = [layout._replace(is_common=layout.is_common or IS_WHOLE) for layout in trials.LAYOUTS.values()]
    others = launched_by(
        card,
        [
            *(partial(trials.products_pass, layout) for layout in layouts),
            partial(kernels.load_family, with_layers(shapes.DENSE_GGUF, 1)),
            *(partial(kernels.load_family, config | {STORED: "Q8_0"}) for config in families),
            *(partial(kernels.load_family, config, weights="float32") for config in families),
        ],
    )
    added = [pair for pair in others.items() if pair[0] not in launches]
    launches.update(added if IS_WHOLE else added[2 * list(CARDS).index(card.architecture) :: 2 * len(CARDS)])
    return {
        "usage": {key: inspect(launch)._asdict() for key, launch in launches.items()},
        "late": [key for config in families for key in launched_late(card, config)],
    }


if __name__ == "__main__":
    gc.freeze()
    print(json.dumps({architecture: compile_for(CARDS[int(architecture)]) for architecture in sys.argv[1:]}))
