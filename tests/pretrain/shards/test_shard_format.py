import io
import json
import shutil
import tarfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gapsum import GapsumError
from gapsum.io import storage
from pretrain.gaps.example import SCORED_STRATEGIES, Example
from pretrain.shards.folder import ShardFolder
from pretrain.shards.manifest import Tar, write_manifest
from pretrain.shards.member import decode_example, encode_example
from pretrain.shards.tar import write_tar

DESCRIPTION = {
    "settings": {"window": 512, "strategies": []},
    "tokenizer": {"fingerprint": "f"},
    "input": {},
    "files": {},
}


def example(tokens, lengths, **priorities):
    scores = {name.replace("_", "-"): np.array(values, np.float64) for name, values in priorities.items()}
    return Example(np.array(tokens, np.int32), np.array(lengths, np.int32), scores)


def plain(example):
    assert (example.tokens.dtype, example.sentence_lengths.dtype) == (np.int32, np.int32)
    assert all(values.dtype == np.float64 for values in example.priorities.values())
    return (
        example.tokens.tolist(),
        example.sentence_lengths.tolist(),
        {k: v.tolist() for k, v in example.priorities.items()},
    )


def numbered_folder(folder, counts):
    """Example i begins with the token i."""
    tars, first = [], 0
    for part, count in enumerate(counts):
        members = [encode_example(example([i] * (1 + i % 7), [1 + i % 7])) for i in range(first, first + count)]
        name = f"train-00000-{part:05d}"
        tars.append(Tar(name, count, count, 0, 0, 0, *write_tar(str(folder), name, members), [4, 4, 4, 4]))
        first += count
    write_manifest(str(folder), DESCRIPTION, {"train": tars, "validation": []})
    return ShardFolder(str(folder))


def numbers(shards, start, count):
    return [int(example.tokens[0]) for example in shards.read("train", start, count)]


def test_the_bytes_of_version_1_never_change():
    stored = bytes.fromhex("03000000 02000000 03 02 0900 000000000000e03f 000000000000d03f 0100 0200 0200 0100")
    stored += bytes.fromhex("6a00 6677 0500 00 01 00")
    original = example([106, 96102, 5], [2, 1], ind_orig=[0.5, 0.25], seq_uniq=[1, 2])
    assert encode_example(original) == stored
    assert plain(decode_example(stored)) == plain(original)


@settings(max_examples=60, deadline=None)
@given(st.data(), st.lists(st.integers(1, 9), min_size=1, max_size=9), st.sets(st.sampled_from(SCORED_STRATEGIES)))
def test_an_example_comes_back_exactly(data, lengths, strategies):
    count = len(lengths)
    tokens = data.draw(st.lists(st.integers(0, 256_102), min_size=sum(lengths), max_size=sum(lengths)))
    scores, ranks = st.lists(st.floats(0, 1), min_size=count, max_size=count), st.permutations(range(1, count + 1))
    original = example(tokens, lengths, **{s: data.draw(scores if "ind" in s else ranks) for s in sorted(strategies)})
    assert plain(decode_example(encode_example(original))) == plain(original)


def test_counts_over_16_bits_and_scores_that_float32_would_tie():
    count = 70_000
    original = example(range(2 * count - 1), [1] * (count - 1) + [count], seq_orig=range(count, 0, -1))
    original.priorities["ind-uniq"] = np.resize([9999 / 10_000, 10_000 / 10_001], count)
    assert len(set(original.priorities["ind-uniq"].astype(np.float32))) == 1
    assert plain(decode_example(encode_example(original))) == plain(original)


@pytest.mark.parametrize("member", [b"", b"x" * 40, encode_example(example([1, 2], [2]))[:-1]])
def test_other_bytes_are_not_an_example(member):
    with pytest.raises(GapsumError, match="not an example"):
        decode_example(member)


def test_a_tar_is_what_tarfile_writes(tmp_path):
    members = [bytes([size % 251]) * size for size in (1, 511, 512, 513, 9000, *range(1, 300))]
    write_tar(str(tmp_path), "train-00000-00000", members)
    expected = io.BytesIO()
    with tarfile.open(fileobj=expected, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for number, member in enumerate(members):
            info = tarfile.TarInfo(f"train-00000-00000-{number:06d}.example")
            info.size = len(member)
            archive.addfile(info, io.BytesIO(member))
    with (
        tarfile.open(tmp_path / "train-00000-00000.tar") as ours,
        tarfile.open(fileobj=io.BytesIO(expected.getvalue())) as theirs,
    ):
        for one, other in zip(ours, theirs, strict=True):
            assert one.get_info() | {"chksum": 0} == other.get_info() | {"chksum": 0}
            assert (one.offset_data, ours.extractfile(one).read()) == (
                other.offset_data,
                theirs.extractfile(other).read(),
            )
    assert (tmp_path / "train-00000-00000.tar").stat().st_size == len(expected.getvalue())


def test_reads_cross_tars_and_index_pages_from_many_threads(tmp_path):
    shards = numbered_folder(tmp_path, [3, 0, 2500, 1, 40])
    assert (shards.count("train"), shards.count("validation")) == (2544, 0)
    spans = [
        (0, 2544),
        (0, 0),
        (2544, 0),
        (2, 2),
        (1026, 2),
        (1027, 1024),
        (2502, 3),
        *((i, 9) for i in range(0, 2500, 50)),
    ]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda span: numbers(shards, *span), spans))
    assert found == [list(range(start, start + count)) for start, count in spans]
    for start, count in ((-1, 1), (2540, 5), (5, -1)):
        with pytest.raises(IndexError):
            shards.read("train", start, count)


def test_a_read_from_a_store_fetches_only_its_bytes(tmp_path, monkeypatch):
    url = f"memory://{tmp_path.name}"
    shards, fetched, read_bytes = numbered_folder(url, [3000]), [], storage.read_bytes
    monkeypatch.setattr(storage, "read_bytes", lambda *a: fetched.append(read_bytes(*a)) or fetched[-1])
    assert numbers(shards, 1500, 4) + numbers(shards, 1520, 1) == [1500, 1501, 1502, 1503, 1520]
    index_page, first, second = map(len, fetched)
    assert (index_page, first // 1024, second // 512) == (2048, 3, 0)
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize("extension", ["tar", "idx"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "zeroed", "deleted"])
def test_damage_names_the_tar(tmp_path, extension, damage):
    shards = numbered_folder(tmp_path, [5, 50])
    path = tmp_path / f"train-00000-00001.{extension}"
    data = bytearray(path.read_bytes())
    data[525] ^= 1
    path.write_bytes({"flipped": data, "cut": data[:500], "zeroed": bytes(len(data)), "deleted": b""}[damage])
    if damage == "deleted":
        path.unlink()
    assert numbers(shards, 0, 5) == [0, 1, 2, 3, 4]
    with pytest.raises(GapsumError, match=r"train-00000-00001\.tar is damaged.*gapsum verify"):
        shards.read("train", 0, 55)


def test_the_fingerprint_is_of_the_content(tmp_path):
    first = numbered_folder(tmp_path / "a", [3, 4])
    assert ShardFolder(shutil.copytree(tmp_path / "a", tmp_path / "b")).fingerprint == first.fingerprint
    assert numbered_folder(tmp_path / "c", [3, 5]).fingerprint != first.fingerprint


def test_folders_that_cannot_be_read(tmp_path):
    def refused(pattern):
        with pytest.raises(GapsumError, match=pattern):
            ShardFolder(str(tmp_path / "shards"))

    refused("does not exist")
    (tmp_path / "shards").mkdir()
    refused("not a shard folder")
    (tmp_path / "shards/job").mkdir()
    refused("unfinished")
    numbered_folder(tmp_path / "shards", [3, 4])
    path = tmp_path / "shards/manifest.json"
    text = path.read_text()
    for changed, pattern in (
        (json.dumps(json.loads(text) | {"format_version": 2}), "format version 2"),
        (text[:100], "not valid JSON"),
        (text.replace('"examples": [3, 4]', '"examples": [3, 5]'), "damaged"),
        (text.replace('"mean_lengths": [[4, 4, 4, 4]', '"mean_lengths": [[1, 2]'), "damaged"),
        (text.replace('"tars": {"train"', '"other": {"train"'), "damaged"),
    ):
        path.write_text(changed)
        refused(pattern)


def test_a_manifest_of_100_000_tars_is_small_in_memory(tmp_path):
    rest = (9000, 15_000, 300_000, 6_000_000, 33_000_000, 34_000_000, "a" * 64, "b" * 64, [60, 200, 350, 390])
    tars = [Tar(f"train-{i // 100:05d}-{i % 100:05d}", *rest) for i in range(100_000)]
    write_manifest(str(tmp_path), DESCRIPTION, {"train": tars, "validation": []})
    tracemalloc.start()
    shards = ShardFolder(str(tmp_path))
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert shards.count("train") == 1_500_000_000
    assert kept < 10e6 and peak < 120e6
