import tracemalloc
from collections import Counter

import prose
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gapsum.records import find_files
from tokenizer import sample as tokenizer_sample
from tokenizer.sample import cut_into_passages, sample_corpus


def write_words(path, words):
    """A document of 300 bytes for each word."""
    return prose.write_jsonl(path, ({"text": f"{word} " * (300 // (len(word) + 1))} for word in words))


def shares(sample):
    counts = Counter(b" ".join(sample.passages).decode().split())
    return {word: count / counts.total() for word, count in counts.items()}


def test_every_part_of_every_file_is_equally_likely(tmp_path):
    write_words(tmp_path / "a.jsonl", ["aa"] * 2000 + ["bb"] * 2000)
    write_words(tmp_path / "b.jsonl", ["cc"] * 1000)
    sample = sample_corpus(find_files([str(tmp_path)]), 300_000, seed=0)
    assert 299_000 < sum(map(len, sample.passages)) <= 300_000
    assert shares(sample) == pytest.approx({"aa": 0.4, "bb": 0.4, "cc": 0.2}, abs=0.05)
    assert not sample.is_whole_corpus


def test_the_seed_decides_the_sample(tmp_path):
    files = find_files([str(prose.write_corpus(tmp_path / "a.jsonl", 300))])
    first, again, other = (sample_corpus(files, 20_000, seed).passages for seed in (0, 0, 1))
    assert first == again
    assert set(first) != set(other)


def test_a_huge_corpus_is_read_only_in_part_but_its_large_files_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_sample, "READ_WHOLE_BYTES", 0)
    write_words(tmp_path / "large.jsonl", ["top"] * 3000 + ["end"] * 3000)
    for number in range(30):
        write_words(tmp_path / f"{number}.jsonl", [f"f{number:02}"] * 100 + ["far"] * 100)
    files = find_files([str(tmp_path)])
    sample = sample_corpus(files, 400_000, seed=0)
    found = shares(sample)
    assert 390_000 < sum(map(len, sample.passages)) <= 400_000
    assert (found.pop("top"), found.pop("end")) == pytest.approx((0.25, 0.25), abs=0.04)
    assert found == pytest.approx({f"f{number:02}": 0.5 / 30 for number in range(30)}, abs=0.01)
    assert sample == sample_corpus(files, 400_000, seed=0)


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    def peak(copies):
        files = find_files([str(write_words(tmp_path / "a.jsonl", ["word"] * 2000))]) * copies
        tracemalloc.start()
        try:
            sample_corpus(files, 100_000, seed=0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # The corpus grows by 6 MB. Twice, since a thread that another test left may allocate meanwhile.
    assert min(peak(12), peak(12)) < peak(2) + 1_000_000


@given(st.lists(st.tuples(st.sampled_from(["word ", "line\n", "語", "x" * 99 + " "]), st.integers(0, 1500))))
def test_division_loses_nothing(parts):
    texts = [unit * count for unit, count in parts]
    passages = list(cut_into_passages(texts))
    assert all(len(passage) <= 1000 and "\n" not in passage for passage in passages)
    assert "".join("".join(passages).split()) == "".join("".join(texts).split())


def test_division_keeps_words_whole():
    text = " ".join(prose.documents(100))
    assert " ".join(cut_into_passages([text, "last"])).split() == [*text.split(), "last"]


def test_a_corpus_is_sampled_in_its_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes("Łódź jest duża.".encode("cp1250"))
    sample = sample_corpus(find_files([str(tmp_path)]), 1000, seed=0, encoding="cp1250")
    assert sample.passages == ["Łódź jest duża.".encode()]
