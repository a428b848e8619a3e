"""The settings that a benchmark compares."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from sooner.checks import check_integer
from sooner.errors import OptionError, suggest
from sooner.options import Options

DRAFT_OPTIONS = ("draft", "draft_tokens", "max_draft_tokens", "verifier")
DEFAULT_CONCURRENCIES = (1, 8)
MAX_CONCURRENCY = 4096
_FIXED_SIZES = (4, 16)
_INTEGERS = (
    "concurrency",
    "tensor_parallel",
    "draft_tokens",
    "max_draft_tokens",
    "threads",
    "max_model_len",
    "max_batch",
    "chunk_size",
)
_NOT_COMPARABLE = ("draft_store", "kv_store", "kv_store_gb", "progress", "seed", "tokenizer", "chat_template")


@dataclass(frozen=True)
class Configuration:
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `LLM`, beyond those that all configurations have."""
    concurrency: int = 1
    url: str | None = None

    @property
    def is_plain(self) -> bool:
        return self.options.get("draft") == ["none"]

    @property
    def plain(self) -> "Configuration":
        """The same without speculation."""
        others = {name: value for name, value in self.options.items() if name not in DRAFT_OPTIONS}
        return Configuration({"draft": ["none"], **others}, self.concurrency, self.url)

    @property
    def name(self) -> str:
        if self.url:
            return self.url + " (plain)" * self.is_plain
        return format_flags(self.options) or "--draft auto"


def format_flags(options: Mapping[str, Any]) -> str:
    """Fit to be pasted into a shell."""
    return " ".join(
        f"--{name.replace('_', '-')} {shlex.quote(str(value))}"
        for name, given in options.items()
        for value in (given if isinstance(given, list) else [given])
    )


def parse_config(text: str) -> dict[str, Any]:
    """Flags, or `name=value`: `--draft ngram --draft-tokens 8` is `draft=ngram draft_tokens=8`."""
    try:
        words = iter(shlex.split(text))
    except ValueError as error:
        raise OptionError(f"--config {text!r} cannot be read ({str(error).lower()}); correct its quotes") from None
    known = ["concurrency", *(one.name for one in fields(Options) if one.name not in _NOT_COMPARABLE)]
    options: dict[str, Any] = {}
    for word in words:
        flag, equals, value = word.partition("=")
        name = flag.lstrip("-").replace("-", "_")
        if not equals and not flag.startswith("-"):
            raise OptionError(f"--config has the stray word {word!r}; write flags, as in '--draft {word}'")
        if name not in known:
            raise OptionError(f"--config cannot set {flag!r}; {suggest(name, known)}")
        if not (value := value if equals else next(words, "")) or value.startswith("--"):
            raise OptionError(f"{flag} has no value in --config; give it one")
        options[name] = [*options.get(name, ()), value] if name == "draft" else _convert(name, value)
    Options.from_keywords({name: value for name, value in options.items() if name != "concurrency"})
    return options


def choose_configurations(
    configs: Sequence[str], drafting: Mapping[str, Any], concurrencies: Sequence[int], rivals: Sequence[str] = ()
) -> list[Configuration]:
    """Those of `configs`, or else a telling few, each after its plain twin. `drafting` holds the user's own flags.

    `rivals` are further values of `draft` for those few. The first is tried at every concurrency.
    """
    configurations: list[Configuration] = []
    if configs:
        for options in map(parse_config, configs):
            own = [options.pop("concurrency")] if "concurrency" in options else concurrencies or [1]
            configurations += [Configuration({**drafting, **options}, concurrency) for concurrency in own]
    else:
        for index, concurrency in enumerate(concurrencies or DEFAULT_CONCURRENCIES):
            variants: list[Mapping[str, Any]] = [{}, drafting]
            variants += [{"draft": [rival]} for rival in rivals[: 1 if index else None]]
            if index == 0:
                variants += [{"draft": ["ngram"]}, *({**drafting, "draft_tokens": size} for size in _FIXED_SIZES)]
            configurations += [Configuration(options, concurrency) for options in variants]
    return _with_plain_twins(configurations)


def server_configurations(urls: Mapping[str, bool], concurrencies: Sequence[int]) -> list[Configuration]:
    """`urls` says of each server whether a request can turn its speculation off."""
    configurations = [Configuration({}, concurrency, url) for concurrency in concurrencies or [1] for url in urls]
    return [
        configuration
        for configuration in _with_plain_twins(configurations)
        if not configuration.is_plain or urls[configuration.url or ""]
    ]


def _with_plain_twins(configurations: Sequence[Configuration]) -> list[Configuration]:
    distinct: dict[tuple[int, str], Configuration] = {}
    for configuration in sorted(
        configurations,
        key=lambda configuration: check_integer("concurrency", configuration.concurrency, 1, MAX_CONCURRENCY),
    ):
        for one in (configuration.plain, configuration):
            if not one.is_plain or one == configuration.plain:
                distinct.setdefault((one.concurrency, one.name), one)
    return list(distinct.values())


def _convert(name: str, value: str) -> Any:
    try:
        return int(value) if name in _INTEGERS else float(value) if name == "kv_cache_gb" else value
    except ValueError:
        raise OptionError(f"{name} must be a number, not {value!r}") from None
