from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from support.servers import wait_until

TEMPLATE = """\
{% set wish = messages[0].content %}
{% if wish == 'loop' %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}
{% if wish == 'memory' %}{{ wish * 10 ** 10 }}{% endif %}
{% if wish == 'text' %}{{ wish * 2 ** 25 }}{% endif %}
{{ wish }}"""
CAUSES = {"loop": "did not finish in", "memory": "ran out of memory", "text": "wrote more than"}


def test_a_template_that_runs_away_fails_its_request_alone(start_command):
    with start_command("--chat-template", TEMPLATE) as server, ThreadPoolExecutor(3) as pool:
        runaways = {cause: pool.submit(server.chat, wish) for wish, cause in CAUSES.items()}
        assert server.chat("fine", max_tokens=1).usage.prompt_tokens == 4
        for cause, runaway in runaways.items():
            with pytest.raises(openai.BadRequestError, match=f"chat template {cause}"):
                runaway.result()

        for worker in psutil.Process(server.process.pid).children():
            worker.kill()
            wait_until(lambda worker=worker: worker.status() == psutil.STATUS_ZOMBIE)
        assert server.chat("again", max_tokens=1).usage.prompt_tokens == 5
        [worker] = psutil.Process(server.process.pid).children()
    assert wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
