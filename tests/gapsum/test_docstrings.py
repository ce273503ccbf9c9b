import json

from gapsum import docstrings


def test_the_corpus_holds_the_training_docstrings_and_none_of_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(docstrings, "_LIBRARIES", "networkx")
    docstrings.write_docstrings(str(tmp_path))

    def read(name):
        return [json.loads(line) for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()]

    corpus = [record["text"] for record in read("corpus")]
    assert {f"{record['summary']}\n{record['document']}" for record in read("labelled/train")} < set(corpus)
    assert sum(map(len, corpus)) >= 100_000
    assert not any(">>>" in text for text in corpus)
    held_out = [record for split in ("validation", "test") for record in read(f"labelled/{split}")]
    assert held_out
    assert not {record["summary"] for record in held_out} & {text.split("\n")[0] for text in corpus}
    assert not {record["document"] for record in held_out} & set(corpus)


def test_a_summary_is_labelled_only_if_its_body_has_most_of_its_words():
    body = "The function returns the shortest paths between all nodes."
    assert docstrings._is_supported("Return the shortest path.", body)
    assert not docstrings._is_supported("Run Dijkstra's algorithm on nodes.", body)
