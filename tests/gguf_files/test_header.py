import contextlib
import os
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from sooner.errors import ModelError
from sooner.weights.gguf.header import read_header
from support.gguf_files import quantised, write_gguf

METADATA = {
    "general.architecture": "llama",
    "count": 7,
    "negative": -3,
    "rate": 0.7,
    "flag": True,
    "text": "naïve ▁",
    "words": ["a", "", "Ġß"],
    "sizes": [1, 2, 3],
    "scores": [0.5, -1.25],
    "flags": [True, False],
}
VALUES = np.arange(3 * 64, dtype=np.float32).reshape(3, 64)
TENSORS = {"plain": VALUES, "half": VALUES[0, :5].astype(np.float16), "blocks": quantised(VALUES, "Q8_0")}


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "model.gguf", METADATA, TENSORS)


def test_it_reads_what_the_package_reads(path):
    header = read_header(path)
    assert (header.metadata.count("words"), header.metadata.count("text")) == (3, None)
    assert dict(header.metadata) == METADATA
    assert header.tensors == {
        one.name: (one.tensor_type.name, tuple(one.shape[::-1]), path, one.data_offset, one.n_bytes)
        for one in gguf.GGUFReader(path).tensors
    }


def test_a_file_is_parsed_once_until_it_changes(path):
    assert read_header(path) is read_header(path)
    write_gguf(path, {"count": 8})
    assert read_header(path).metadata["count"] == 8


def test_splits_are_joined_and_a_missing_or_foreign_one_is_named(tmp_path):
    first = write_gguf(tmp_path / "model.gguf", METADATA, TENSORS, per_file=1)
    header = read_header(first)
    assert [one.file for one in header.tensors.values()] == list(header.files) == sorted(tmp_path.iterdir())
    with pytest.raises(ModelError, match="give the first, model-00001-of-00003"):
        read_header(header.files[1])
    header.files[2].replace(header.files[1])
    with pytest.raises(ModelError, match="is not part 2"):
        read_header(first)
    header.files[1].unlink()
    with pytest.raises(ModelError, match="lacks model-00002-of-00003"):
        read_header(first)
    with pytest.raises(ModelError, match="is one of 3 parts"):
        read_header(first.rename(tmp_path / "blob"))


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"GGUF\x01\0\0\0", "version 1 of GGUF"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"tjgg", "from before GGUF"),
        (b"<!DOCTYPE html>", "no GGUF file"),
        (b"version https://git-lfs.github.com", "Git LFS pointer"),
    ],
)
def test_other_formats_are_named(path, start, message):
    path.write_bytes(start + path.read_bytes()[len(start) :])
    with pytest.raises(ModelError, match=message):
        read_header(path)


def test_every_truncation_is_noticed(path):
    last = read_header(path).tensors["blocks"]
    for length in reversed(range(last.offset + last.bytes)):
        os.truncate(path, length)
        with pytest.raises(ModelError, match="truncated"):
            read_header(path)


def test_random_damage_gives_one_line_and_takes_little_memory(path):
    whole, end, chance = path.read_bytes(), read_header(path).tensors["plain"].offset, random.Random(0)
    messages = []
    tracemalloc.start()
    with contextlib.ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        for number in range(1500):
            at = chance.randrange(end)
            patch = chance.choice([chance.randbytes(1), struct.pack("<Q", 2 ** chance.randrange(65) - 1)])
            damaged = path.with_name(str(number))
            damaged.write_bytes(whole[:at] + patch + whole[at + len(patch) :])
            try:
                header = read_header(damaged)
            except ModelError as error:
                messages.append(str(error))
            else:
                dict(header.metadata)
                assert all(one.offset + one.bytes <= len(whole) for one in header.tensors.values())
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    assert len(messages) > 500
    assert not any("\n" in message for message in messages)


def test_a_vocabulary_that_was_seen_before_is_not_taken_for_another_of_its_length(tmp_path):
    lists = [["a", "bc"], ["a", "bc"], ["ab", "c"], ["a", "bcd"], ["a", ""]]
    files = [write_gguf(tmp_path / f"{at}.gguf", {"tokens": one, "next": at}) for at, one in enumerate(lists)]
    read = [read_header(file).metadata for file in files]
    assert [one.digest("tokens") == read[0].digest("tokens") for one in read] == [True, True, False, False, False]
    assert [(one["next"], one["tokens"]) for one in read] == list(enumerate(lists))
