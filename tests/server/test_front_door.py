"""Host names, errors that no route writes, and the log of refusals."""

import http.client
import json
import socket

import pytest
from server.test_refusals import CHAT, HI, assert_refused

from sooner.errors import OptionError
from sooner.server import listening


def logged_by(server, action):
    before = len(server.log.read_text())
    action()
    return server.log.read_text()[before:].splitlines()


def send_raw(server, request):
    with socket.create_connection(server.address, 60) as client:
        client.sendall(request)
        (response := http.client.HTTPResponse(client)).begin()
        return response.status, json.load(response)


def test_a_foreign_name_is_refused_on_every_route(server):
    paths = [*server.fetch("/openapi.json")[1]["paths"], "/", "/openapi.json", "/absent"]
    assert {CHAT, "/health", "/metrics"} < set(paths)
    for path in paths:
        for body in (None, HI):
            status, answer, _ = server.fetch(path, body, Host="other.example:8202")
            assert (status, "--allowed-hosts" in answer["error"]["message"]) == (403, True)


def test_only_names_that_nobody_can_register_are_answered(server):
    own = ["localhost", "LocalHost.:80", "app.localhost:1", "127.0.0.2:8000", "[::1]:8000", "[::1]", "0.0.0.0:8000"]
    foreign = [
        "localhost.example",
        "notlocalhost",
        "127.0.0.1.example",
        "a.example/.localhost",
        "localhost:1@a.example",
    ]
    statuses = {host: server.fetch("/health", Host=host)[0] for host in (*own, "host.docker.internal", *foreign)}
    assert statuses == dict.fromkeys((*own, "host.docker.internal"), 200) | dict.fromkeys(foreign, 403)
    assert send_raw(server, b"GET /health HTTP/1.0\r\n\r\n")[0] == 200
    assert send_raw(server, b"GET /health HTTP/1.1\r\nHost: localhost\r\nHost: a.example\r\n\r\n")[0] in (400, 403)


def test_more_names_can_be_listed_and_a_refused_preflight_has_the_shape(start):
    names = ("--allowed-hosts", "LLM.example", "--allowed-hosts", "*.team.example")
    with start(*names, "--allowed-origins", "https://app.example") as server:
        hosts = ("llm.example:443", "a.team.example", "localhost", "team.example", "a.llm.example")
        assert [server.fetch("/health", Host=host)[0] for host in hosts] == [200, 200, 200, 403, 403]
        asking = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
        assert_refused(server.fetch(CHAT, method="OPTIONS", **asking), 400, "origin")


@pytest.mark.parametrize(
    ("host", "listed", "is_checked"),
    [("0.0.0.0", [], False), ("0.0.0.0", ["a.example"], True), ("127.0.0.2", [], True), ("localhost", [], True)],
)
def test_names_are_checked_on_loopback_or_when_some_are_listed(host, listed, is_checked):
    listener = listening.Listener(host, 0, None, None, listed)  # It binds, and never listens.
    listener.socket.close()
    assert bool(listener._names) == is_checked


@pytest.mark.parametrize("name", ["", "https://a.example", "a.example:443", "a.example,b.example"])
def test_a_listed_name_that_could_never_match_is_explained(name):
    with pytest.raises(OptionError, match="without scheme or port"):
        listening.Listener("127.0.0.1", 0, None, None, [name])


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"a secret\r\n\r\n",
        b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: secret\r\n\r\n",
        b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nsecret\r\n",
    ],
)
def test_malformed_http_gets_the_shape_and_one_line(server, request_bytes):
    lines = logged_by(server, lambda: assert_refused(send_raw(server, request_bytes), 400, "not valid HTTP"))
    assert lines == ["refused malformed HTTP: 400 Bad Request"]


@pytest.mark.parametrize(
    ("path", "body", "headers", "line"),
    [
        ("/v1/embeddings", HI, {}, "POST /v1/embeddings from 127.0.0.1: 404 Not Found, code unknown_route"),
        ("/v1/secret%0A%1B[2J?secret", None, {}, "GET /v1/* from 127.0.0.1: 404 Not Found, code unknown_route"),
        (CHAT, HI | {"model": "secret"}, {}, "404 Not Found, code model_not_found, field model"),
        ("/v1/completions", {"prompt": "secret" * 400_000}, {}, "400 Bad Request, code context_length_exceeded"),
        (CHAT, HI | {"messages": [{"role": "user", "content": [{"secret": 1}]}]}, {}, "Request, field messages"),
        (CHAT, {"messages": [{"role": "secret"}]}, {}, f"POST {CHAT} from 127.0.0.1: 400 Bad Request"),
        ("/", None, {"Host": "secret", "X-Forwarded-For": "secret"}, "GET /: 403 Forbidden, code host_not_allowed"),
        (
            CHAT,
            HI | {"stream": True, "guided_choice": ["ab"], "logit_bias": {"98": float("-inf")}},
            {},
            f"failed POST {CHAT} from 127.0.0.1 within its stream",
        ),
    ],
    ids=["route", "path", "model", "length", "key", "message", "headers", "stream"],
)
def test_a_refusal_is_logged_once_without_its_text(server, path, body, headers, line):
    [logged] = logged_by(server, lambda: server.fetch(path, body, **headers))
    assert line in logged
    assert "secret" not in logged
