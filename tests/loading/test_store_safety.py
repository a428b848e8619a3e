"""The draft store across releases, kills, full disks and processes."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy

from sooner import LLM, DraftContext, SamplingParams
from sooner.drafters.recycle import RecycleDrafter
from sooner.drafters.store import DraftStore
from sooner.drafters.suffix import SuffixDrafter

FORMAT_1 = Path(__file__).with_name("store-format-1")
WRITER = """
import os, resource, signal, sys
from sooner.drafters.store import DraftStore
from sooner.drafters.suffix import SuffixDrafter

folder, token, fate = sys.argv[1], int(sys.argv[2]), sys.argv[3]
if fate == "killed":
    os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
if fate == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
print(flush=True), sys.stdin.read()
for turn in range(40 if fate == "busy" else 1):
    store, drafter = DraftStore(folder, "tokenizer"), SuffixDrafter()
    store.load([drafter])
    drafter.preload([[token + 10 * turn] * 500])
    store.save()
"""


def write(folder, *jobs):
    """All at once. Returns each one's status and what it printed."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, folder, *job], text=True, **pipes) for job in jobs]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    endings = []
    for writer in writers:
        with writer:
            endings.append((writer.stderr.read(), writer.wait()))
    return endings


def stored(folder):
    DraftStore(folder, "tokenizer").load([drafter := SuffixDrafter()])
    return drafter.export_state()["tokens"].reshape(-1, 500).tolist()


def test_a_kill_or_a_full_disk_leaves_the_previous_store_whole(tmp_path):
    assert write(tmp_path, ("1", "well")) == [("", 0)]
    killed, full = write(tmp_path, ("2", "killed"), ("3", "full"))
    assert killed[1] == -signal.SIGKILL
    assert "cannot save" in full[0]
    assert stored(tmp_path) == [[1] * 500]

    [leftover] = tmp_path.glob(".suffix.*")
    os.utime(leftover, (0, 0))
    write(tmp_path, ("4", "well"))
    assert set(os.listdir(tmp_path)) - {".lock"} == {"suffix.safetensors"}


def test_processes_that_share_a_store_lose_and_repeat_nothing(tmp_path):
    assert write(tmp_path, ("1", "busy"), ("2", "busy")) == [("", 0)] * 2
    assert sorted(stored(tmp_path)) == [[token + 10 * turn] * 500 for turn in range(40) for token in (1, 2)]
    assert set(os.listdir(tmp_path)) - {".lock"} == {"suffix.safetensors"}


@pytest.mark.parametrize(("salt", "text", "guess"), [(None, b"The quick", b" brown"), ("tenant", b"Pack my", b" box")])
@pytest.mark.parametrize("subfolder", ["", "replica-1"])
def test_format_1_opens(model, tmp_path, caplog, subfolder, salt, text, guess):
    """Every later release must pass this with the files as they are. Never write them anew."""
    shutil.copytree(FORMAT_1, (folder := tmp_path / "store") / subfolder)
    suffix, recycle = SuffixDrafter(), RecycleDrafter()
    with LLM(model, draft=[suffix, recycle], draft_store=folder, threads=1):
        assert (len(suffix.export_state()["tokens"]), len(recycle.export_state()["tokens"])) == (39, 35)
        context = DraftContext(0, list(text), len(text), SamplingParams(cache_salt=salt), max_nodes=8, max_depth=8)
        [tree], [recycled] = suffix.draft([context]), recycle.draft([context])
    assert bytes(tree.tokens).startswith(guess)
    assert recycled.tokens[0] == guess[0]
    assert not caplog.text


def test_format_1_stays_whole_when_it_is_added_to(model, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "store")
    with LLM(model, draft=["suffix", "recycle"], draft_tokens=4, draft_store=folder, threads=1) as llm:
        llm.generate("Once", SamplingParams(max_tokens=8, ignore_eos=True, cache_salt="newcomer"))
    for path in FORMAT_1.iterdir():
        before, after = safetensors.numpy.load_file(path), safetensors.numpy.load_file(folder / path.name)
        for name, array in before.items():
            assert len(after[name]) > len(array)
            assert after[name][: len(array)].tolist() == array.tolist()
