"""A real `sooner serve` process."""

import inspect
import json
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from support.forked import Forked


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def last_error(stream):
    """The error with which a stream's text ends."""
    *_, event, done, _ = stream.split("\n\n")
    assert done == "data: [DONE]"
    return json.loads(event.removeprefix("data: "))["error"]


def events_of(stream):
    """The data of a stream's events. Those that have a name must repeat it as their type."""
    events = []
    for name, data in re.findall(r"^(?:event: (.*)\n)?data: (\{.*)$", stream, re.MULTILINE):
        events.append(json.loads(data))
        assert events[-1].get("type", "") == name
    return events


class Server:
    def __init__(self, model, log: Path, *flags, key=None, program=(sys.executable, "-m", "sooner"), env=None):
        self.log, self.key = log, key
        arguments = ["serve", model, "--port", 0, "--threads", 1, "--kv-cache-gb", 0.2, *flags]
        log.write_text("")
        self.process = self._start(program, arguments, env)
        try:
            wait_until(lambda: "Serving on" in log.read_text() or self.process.poll() is not None, 180)
            found = re.search(r"Serving on (http://([\d.]+):(\d+))", log.read_text())
            assert found, log.read_text()
            self.url, self.address = found[1], (found[2], int(found[3]))
            self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "unused", max_retries=0, timeout=120)
            self.name = self.client.models.list().data[0].id
        except BaseException:
            self.process.kill()
            raise

    def _start(self, program, arguments, env):
        with self.log.open("a") as file:
            return subprocess.Popen(list(map(str, [*program, *arguments])), stderr=file, stdout=file, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def chat(self, content="Hi", **options):
        options.setdefault("messages", [{"role": "user", "content": content}])
        return self.client.chat.completions.create(model=self.name, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model=self.name, prompt=prompt, **options)

    def fetch(self, path, body=None, method=None, **headers):
        """The status, the body (parsed if it is JSON) and the headers."""
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"} | headers
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers, method=method), timeout=120
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        return (
            response.status,
            json.loads(text) if "json" in response.headers.get("Content-Type", "") else text,
            response.headers,
        )

    def metric(self, name, **labels):
        samples = [
            sample for family in text_string_to_metric_families(self.fetch("/metrics")[1]) for sample in family.samples
        ]
        return sum(one.value for one in samples if one.name == name and labels.items() <= one.labels.items())

    def wait_until_idle(self):
        wait_until(lambda: self.metric("vllm:num_requests_running") + self.metric("vllm:kv_cache_usage_perc") == 0)


class ForkedServer(Server):
    """Starts sooner, for tests that only talk to it."""

    def _start(self, program, arguments, env):
        return Forked(program[-1], arguments, env, self.log)


class Replicas(Server):
    """A server with two."""

    def __init__(self, model, log, *flags, **options):
        super().__init__(model, log, "--replicas", 2, "--device", "cpu", *flags, **options)

    def __exit__(self, *exception):
        self.process.send_signal(signal.SIGINT)  # Killed, it would leave its replicas on a cluster.
        try:
            self.process.wait(120)
        finally:
            super().__exit__(*exception)

    def process_of(self, number):
        return psutil.Process(int(re.findall(rf"replica {number} \(process (\d+)", self.log.read_text())[-1]))

    def count_starts(self):
        return len(re.findall(r"replica \d \(process", self.log.read_text()))

    def by_replica(self, name, **labels):
        return [self.metric(name, engine=engine, **labels) for engine in "01"]


def failure_to_start(model, *more):
    """The last line of a server whose replicas cannot run."""
    flags = ["--port", 0, "--replicas", 2, "--device", "cpu", "--threads", 1, "--kv-cache-gb", 0.1, *more]
    command = list(map(str, [sys.executable, "-m", "sooner", "serve", model, *flags]))
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 1, ended.stderr
    return ended.stderr.splitlines()[-1]


def shared_server_tests(*modules):
    """Those of their tests that use the `server` fixture and start no other, by name."""
    found = {name: test for module in modules for name, test in vars(module).items() if name.startswith("test_")}
    fixtures = {name: inspect.signature(test).parameters for name, test in found.items()}
    servers = {"server", "start", "start_command"}
    return {name: test for name, test in found.items() if servers & set(fixtures[name]) == {"server"}}
