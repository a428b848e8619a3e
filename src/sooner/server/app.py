"""The routes."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import metadata
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from sooner.chat.conversation import Conversation
from sooner.chat.protocol import DetokenizeRequest, TokenizeText
from sooner.engine.engine import Engine
from sooner.engine.runner import EngineRunner
from sooner.errors import PromptTooLongError, SoonerError
from sooner.sampling.params import SamplingParams
from sooner.server.apis.chat import Chat
from sooner.server.apis.completions import Completions
from sooner.server.apis.exchange import AnswerExchange, Exchange
from sooner.server.apis.infill import Infill
from sooner.server.apis.messages import Messages
from sooner.server.apis.responses import Responses
from sooner.server.apis.responses_store import response_store
from sooner.server.auth import guards
from sooner.server.bodies import Pacer
from sooner.server.dialects import RESPONSES_PATH, dialect_of
from sooner.server.errors import ApiError, json_response
from sooner.server.metrics import Metrics
from sooner.server.playground import playground
from sooner.server.preparer import Preparer
from sooner.server.recorder import Record
from sooner.server.room import Room
from sooner.server.sending import GenerationResponse
from sooner.server.settings import ANY_MODEL, ServerSettings
from sooner.text import sandbox
from sooner.text.substitutes import MaskedText

APIS: tuple[type[Exchange[Any]], ...] = (Chat, Completions, Messages, Responses, Infill)


class Service:
    """An engine behind HTTP. It takes the engine over until it is closed."""

    def __init__(
        self, engine: Engine, defaults: SamplingParams, settings: ServerSettings, record: Record | None
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._names = [name for name in settings.model_names if name != ANY_MODEL]
        self._record = record
        if engine.tokenizer.has_chat_template:
            sandbox.start_helper()
        self._preparer = Preparer(engine, defaults, settings)
        metrics = Metrics(engine, self._names[0])
        self.registry = metrics.registry
        self._runner = EngineRunner(engine, metrics)
        self._pacer = Pacer(self._runner.is_busy)
        self._rooms = defaultdict[str | None, Room](partial(Room, engine.max_batch, settings.max_queue))
        self._started = int(time.time())
        self.app = self._route()

    @property
    def is_healthy(self) -> bool:
        return self._runner.is_healthy

    def close(self) -> None:
        self._runner.stop()

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._describe(name) for name in self._names]})

    async def model(self, name: str) -> Response:
        return json_response(self._describe(self._resolve(name)))

    def tokenize(self, body: TokenizeText) -> Response:
        self._resolve(body.model)
        text: str | MaskedText | None = body.content if body.prompt is None else body.prompt
        if (text is None) == (body.messages is None):
            raise ApiError("give either prompt or messages", param="prompt")
        if text is None:
            try:
                job = Conversation.model_validate(body.model_dump()).to_job(SamplingParams())
            except ValidationError as error:
                raise RequestValidationError(
                    [{**one, "loc": ("body", *one["loc"])} for one in error.errors()]
                ) from None
            _, text = self._preparer.prompter.render(job)
        tokens = self._preparer.prompter.encode(
            text, body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
        )
        bytes_of = self._engine.tokenizer.token_bytes
        texts = [bytes_of(token).decode(errors="replace") for token in tokens] if body.return_token_strs else None
        return json_response(
            {"count": len(tokens), "max_model_len": self._engine.max_model_len, "tokens": tokens, "token_strs": texts}
        )

    def detokenize(self, body: DetokenizeRequest) -> Response:
        self._resolve(body.model)
        if not all(0 <= token < self._engine.model.vocab_size for token in body.tokens):
            raise ApiError(f"tokens must be ids from 0 to {self._engine.model.vocab_size - 1}", param="tokens")
        text = self._engine.tokenizer.decode(body.tokens, skip_special_tokens=False)
        return json_response({"prompt": text, "content": text})

    async def health(self) -> Response:
        if not self.is_healthy:
            raise ApiError("the engine has failed; see the server's log, and restart it", 503)
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST)

    async def _generate(self, exchange: Exchange[Any], tenant: str | None) -> Response:
        visit = self._rooms[tenant].enter(exchange.reply_count)
        try:
            await run_in_threadpool(exchange.prepare, self._preparer, tenant)
            visit.hold_logprobs([output.request for output in exchange.outputs])
            return GenerationResponse(exchange, self._runner, self._pacer, self._record, visit)
        except PromptTooLongError as error:
            visit.end()
            return exchange.too_long(ApiError.of(error))
        except BaseException:
            visit.end()
            raise

    async def _count(self, exchange: AnswerExchange[Any], tenant: str | None) -> Response:
        return json_response(await run_in_threadpool(exchange.count, self._preparer))

    def _endpoint(
        self, api: type[Exchange[Any]], handle: Callable[[Any, str | None], Awaitable[Response]]
    ) -> Callable[..., Awaitable[Response]]:
        async def endpoint(body: Any, request: Request) -> Response:
            name = self._resolve(None if (body.model or "").startswith(api.aliases) else body.model)
            return await handle(api(body, name), request.scope["tenant"])

        endpoint.__annotations__["body"] = api.body_type  # FastAPI parses and describes the body by it.
        return endpoint

    def _resolve(self, name: str | None) -> str:
        if name and name not in self._names and ANY_MODEL not in self._settings.model_names:
            raise ApiError(
                f"this server has no model {name!r}; ask for {self._names[0]!r}, or start it with --served-model-name",
                404,
                param="model",
                code="model_not_found",
            )
        return name if name and name in self._names else self._names[0]

    def _describe(self, name: str) -> dict[str, Any]:
        described = {"id": name, "object": "model", "created": self._started, "owned_by": "sooner"}
        return described | {"max_model_len": self._engine.max_model_len}

    def _route(self) -> FastAPI:
        # The pages that FastAPI would add load their scripts from elsewhere.
        app = FastAPI(
            title="Sooner",
            version=metadata.version("sooner"),
            docs_url=None,
            redoc_url=None,
            middleware=[*guards(self._settings), *response_store(self._settings)],
        )
        for api in APIS:
            app.post(api.path, name=api.__name__)(self._endpoint(api, self._generate))
            if issubclass(api, AnswerExchange):
                app.post(api.count_path, name="Count tokens")(self._endpoint(api, self._count))
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)
        app.get("/health")(self.health)
        app.get("/metrics")(self.metrics)
        app.get("/", include_in_schema=False)(playground)
        for kind in (SoonerError, RequestValidationError, HTTPException):
            app.add_exception_handler(kind, _report)
        return app


async def _report(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404:  # Clients take a bare 404 for a wrong model.
        paths = sorted([*(route.path_format for route in request.app.routes), f"{RESPONSES_PATH}/{{id}}"])
        error = ApiError(f"this server has no such route; use one of {', '.join(paths)}", 404, code="unknown_route")
    return dialect_of(request.scope["path"]).response(ApiError.of(error), getattr(error, "headers", None))
