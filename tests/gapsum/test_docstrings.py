import json

from gapsum import docstrings


def test_the_corpus_holds_the_training_docstrings_and_none_of_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(docstrings, "_CORPUS_BYTES", 100_000)
    docstrings.write_docstrings(str(tmp_path))

    def read(name):
        return [json.loads(line) for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()]

    corpus = [record["text"] for record in read("corpus")]
    assert corpus == [f"{record['summary']}\n{record['document']}" for record in read("labelled/train")]
    assert sum(map(len, corpus)) >= 100_000
    assert not any(">>>" in text for text in corpus)
    held_out = {record["summary"] for split in ("validation", "test") for record in read(f"labelled/{split}")}
    assert held_out
    assert not held_out & {text.split("\n")[0] for text in corpus}
