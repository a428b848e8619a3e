"""A model's own settings hold on the command line and in the server."""

import json

import pytest

from support.servers import ForkedServer

ONLY_AB = {"suppress_tokens": sorted({*range(259)} - {*b"ab"}), "max_new_tokens": 30}


@pytest.fixture
def strict(own_model):
    (own_model / "generation_config.json").write_text(
        json.dumps(ONLY_AB | {"bad_words_ids": [list(b"aa"), list(b"bb")]})
    )
    return own_model


def test_on_the_command_line(sooner, strict):
    assert sooner("run", strict, "Hi", "--threads", 1, "--top-k", 5).out.strip() in ("ab" * 15, "ba" * 15)


def test_a_refusal_names_the_way_on(run, own_model):
    (own_model / "generation_config.json").write_text('{"num_beams": 4}')
    run("Hi", model=own_model).assert_refused("num_beams=4 is not supported", "ignore_settings=num_beams")
    assert run("Hi", "--ignore-settings", "num_beams", model=own_model).status == 0


def test_in_the_server(strict, tmp_path):
    with ForkedServer(strict, tmp_path / "log") as server:
        assert server.chat(temperature=2).choices[0].message.content in ("ab" * 15, "ba" * 15)
        assert server.complete("a", max_tokens=40).choices[0].text == "ba" * 20
