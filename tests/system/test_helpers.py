"""Chat templates and grammars run in helper processes, wherever Sooner is used."""

import enum
import json
import os
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import psutil
import pytest

from sooner.system.helper import Helper
from sooner.text import sandbox
from support.servers import is_gone, wait_until

LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "A0: /a?/\n" + "".join(f"A{level + 1}: A{level} A{level}\n" for level in range(16))


def test_a_callers_own_objects_reach_the_template():
    @dataclass
    class User:
        name: str
        lock: object

        def greet(self, word):
            return f"{word} {self.name}"

    class Mood(enum.StrEnum):
        GLAD = "glad"

    source = "{{ user.greet('Hi') }} {{ twice(2) }} {{ mood | tojson }} {{ items | list }}"
    variables = {"user": User("Ann", threading.Lock()), "twice": lambda x: 2 * x, "mood": Mood.GLAD}
    assert sandbox.render(source, variables | {"items": (x for x in "ab")}) == """Hi Ann 4 "glad" ['a', 'b']"""


def test_standard_types_need_no_fork(monkeypatch):
    monkeypatch.delattr(Helper, "fork")
    variables = {"day": date(2024, 5, 6), "table": OrderedDict(a={1})}
    assert sandbox.render("{{ day.strftime('%d.%m.') }} {{ table.a }}", variables) == "06.05. {1}"


@pytest.mark.parametrize("variables", [{}, {"own": lambda: 0}], ids=["plain", "objects"])
def test_a_template_is_limited_outside_the_server(variables):
    with pytest.raises(sandbox.TemplateFaultError, match="ran out of memory"):
        sandbox.render("{{ text * 10 ** 10 }}", variables | {"text": "a"})
    assert sandbox.render("{{ 1 + 1 }}", variables) == "2"


def test_a_forked_child_has_helpers_of_its_own():
    assert sandbox.render("{{ 1 }}", {}) == "1"
    ours = list(sandbox._helpers._idle)
    if not (pid := os.fork()):
        try:
            are_closed = all(helper._connection.closed and helper._lifeline.closed for helper in ours)
            text = sandbox.render("{{ 2 }}", {})
            for helper in ours:
                helper.close()
            os._exit(0 if are_closed and text == "2" else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert all(helper.is_idle for helper in ours)
    assert sandbox.render("{{ 3 }}", {}) == "3"


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("variables", ["{}", "{'own': lambda: 0}"], ids=["plain", "objects"])
def test_a_busy_helper_ends_with_its_parent(ending, variables):
    program = f"from sooner.text import sandbox; sandbox.render({LOOP!r}, {variables})"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as parent:
        [helper] = wait_until(lambda: [one for one in psutil.Process(parent.pid).children() if one.nice() > os.nice(0)])
        spent = helper.cpu_times().user
        parent.send_signal(ending)
        assert parent.wait() == -ending
        while not is_gone(helper):  # By itself, it would go on to its limit of three seconds.
            with suppress(psutil.NoSuchProcess):
                assert helper.cpu_times().user < spent + 1


def test_ctrl_c_stops_a_command_within_a_grammar(model):
    structure = json.dumps({"grammar": f'start: ("x"|"y") ("1"|"2") ("3"|"4") A16\n{DOUBLING}'})
    command = [sys.executable, "-m", "sooner", "run", model, "Hi", "--threads", "1", "--structured-outputs", structure]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        family = psutil.Process(run.pid).children
        [busy] = wait_until(lambda: [one for one in family(recursive=True) if one.nice() > os.nice(0)])
        busy.suspend()  # No limit will end the wait now.
        helpers = family(recursive=True)
        run.send_signal(signal.SIGINT)
        assert b"Traceback" not in run.communicate(timeout=60)[1]
    assert run.returncode in (130, -signal.SIGINT)
    assert wait_until(lambda: all(map(is_gone, helpers)))
