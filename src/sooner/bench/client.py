"""A client for any OpenAI-compatible server, which times one streamed answer."""

import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields, is_dataclass
from typing import Any

from sooner.bench.runs import Sample, digest_of
from sooner.bench.workload import Task
from sooner.data.framing import as_messages
from sooner.errors import OptionError, RequestError, SoonerError, one_line, suggest
from sooner.sampling.params import SamplingParams

TIMEOUT_SECONDS = 600
_ALWAYS_SENT = ("temperature", "max_tokens")


class Client:
    def __init__(self, url: str, model: str, api_key: str | None = None) -> None:
        """A server that has one model is asked for that, whatever its name."""
        if not url.startswith(("http://", "https://")):
            raise OptionError(f"--url must be an address such as http://127.0.0.1:8000, not {url!r}")
        self.url = url
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._api_key = api_key
        with self._open("models") as response:
            listed = {entry["id"]: entry for entry in json.load(response)["data"]}
        if model not in listed and len(listed) != 1:
            raise OptionError(f"{url} does not serve {model!r}; {suggest(model, listed)}")
        self.model = model if model in listed else next(iter(listed))
        owner = listed[self.model].get("owned_by")
        self.is_sooner = owner == "sooner"
        self.takes_salts = owner in ("sooner", "vllm")

    def ask(self, task: Task, extra: Mapping[str, Any]) -> tuple[Sample, str]:
        messages = as_messages(task.prompt)
        body = {"model": self.model, "messages" if messages else "prompt": task.prompt, **_sampling(task.params)}
        body |= task.shaping | {"stream": True, "stream_options": {"include_usage": True}, **extra}
        sent, first_token = time.perf_counter(), None
        pieces: list[str] = []
        closing: dict[str, Any] = {}
        with self._open("chat/completions" if messages else "completions", body) as response:
            for event in _events(response):
                if error := event.get("error"):
                    raise RequestError(f"{self.url} failed on line {task.line} ({_message(error)}); see its log")
                closing |= {key: event[key] for key in ("usage", "metrics", "timings") if event.get(key)}
                if piece := "".join(map(_text, event.get("choices") or ())):
                    first_token = first_token or time.perf_counter()
                    pieces.append(piece)
            ended = time.perf_counter()
            if "usage" not in closing:
                raise RequestError(f"{self.url} gave no token counts; use a server that knows stream_options")
            first_token, text = first_token or ended, "".join(pieces)
            return _sample(task, text, closing, first_token - sent, ended - first_token), text

    @contextmanager
    def _open(self, route: str, body: Mapping[str, Any] | None = None) -> Iterator[http.client.HTTPResponse]:
        try:
            data = None if body is None else json.dumps(body).encode()
            request = urllib.request.Request(f"{self._base}/{route}", data, {"Content-Type": "application/json"})
            if self._api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self._api_key.strip()}")
            with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                yield response
        except SoonerError:
            raise
        except urllib.error.HTTPError as error:
            remedy = "give its --api-key" if error.code in (401, 403) else "check the address and the request"
            with error:
                answer = _message(error.read(4000).decode(errors="replace"))
            raise RequestError(f"{self.url} answered {error.code} to /v1/{route} ({answer}); {remedy}") from None
        except (OSError, http.client.HTTPException) as error:
            cause = one_line(getattr(error, "reason", error))
            raise RequestError(f"cannot reach {self.url} ({cause}); check that the server runs") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RequestError(f"{self.url} does not speak OpenAI's API at /v1/{route}; check the address") from None


def _sampling(params: SamplingParams) -> dict[str, Any]:
    """Only what differs from the defaults, since servers refuse what they do not know."""
    defaults = SamplingParams()
    given = {
        one.name: asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
        for one in fields(params)
        if (value := getattr(params, one.name)) != getattr(defaults, one.name) or one.name in _ALWAYS_SENT
    }
    if "prediction" in given:
        given["prediction"] = {"type": "content", "content": given["prediction"]}
    return {name: dict(value) if isinstance(value, Mapping) else value for name, value in given.items()}


def _events(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    for line in response:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield json.loads(data)


def _text(choice: Mapping[str, Any]) -> str:
    delta = choice.get("delta") or {}
    thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
    calls = "".join(str(part) for call in delta.get("tool_calls") or () for part in call["function"].values() if part)
    return f"{choice.get('text') or ''}{thought}{delta.get('content') or ''}{calls}"


def _message(error: Any) -> str:
    try:
        error = json.loads(error)["error"] if isinstance(error, str) else error
        error = error["message"]
    except (ValueError, LookupError, TypeError):
        pass
    return " ".join(str(error).split())[:300]


def _sample(task: Task, text: str, closing: Mapping[str, Any], first_token: float, decoding: float) -> Sample:
    """Sooner and vLLM count guesses under `metrics`, and llama.cpp under `timings`."""
    usage, timings = closing["usage"], closing.get("timings", {})
    metrics = closing.get("metrics", {}).get("speculative_decoding") or {}
    tokens = int(usage["completion_tokens"])
    accepted = metrics.get("num_accepted_draft_tokens", timings.get("draft_n_accepted", 0 if timings else None))
    return Sample(
        task,
        digest_of(text),
        usage.get("prompt_tokens"),
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        tokens,
        first_token,
        decoding,
        drafted_tokens=metrics.get("num_draft_tokens", timings.get("draft_n", 0 if timings else None)),
        accepted_tokens=accepted,
        steps=None if accepted is None else max(tokens - 1 - accepted, int(tokens > 1)),
    )
