import json

import pytest
from commands import gapsum
from prose import write_jsonl

from gapsum.cli import main

SENTENCES = ["Cats chase mice.", "Of the and the.", "Mice fear cats.", "The rain of the day and."]


@pytest.fixture
def run(tmp_path, capsys):
    def run(records, *flags):
        code = main(["select", str(write_jsonl(tmp_path / "in.jsonl", records)), *map(str, flags)])
        out, error = capsys.readouterr()
        return [json.loads(line) for line in out.split("\n")[:-1]] if code == 0 else (code, error)

    return run


def test_text_and_split_sentences_give_the_same_line(run):
    expected = {
        "sentences": SENTENCES,
        "selected": [1, 3],
        "input": "Cats chase mice. <mask_1> Mice fear cats. <mask_1>",
        "target": "Of the and the. The rain of the day and.",
    }
    assert run([{"text": "\n".join(SENTENCES)}, {"Sentences": SENTENCES}], "--ratio", 0.5) == [expected] * 2


@pytest.mark.parametrize(
    ("flags", "selected"),
    [(["--drop-stop-words"], [0, 2]), (["--strategy", "lead"], [0, 1]), (["--strategy", "seq-uniq"], [2, 3])],
)
def test_options(run, flags, selected):
    assert run([{"sentences": SENTENCES}], "--ratio", 0.5, *flags)[0]["selected"] == selected


def test_language_and_text_field(run):
    record = {"inhalt": "Er kam am 3. Mai an.", "sentences": 2}
    assert run([record], "--language", "de", "--text-field", "inhalt")[0]["sentences"] == [record["inhalt"]]


@pytest.mark.parametrize("strategy", ["random", "lead", "ind-orig", "ind-uniq", "seq-orig", "seq-uniq"])
def test_every_record_gets_its_line(run, strategy):
    records = [{"text": ""}, {"text": " \n"}, {"sentences": []}, {"text": "?!"}, {"text": "One."}, {"sentences": [""]}]
    lines = run(records, "--strategy", strategy)
    assert [line["selected"] for line in lines] == [[], [], [], [0], [0], [0]]
    assert lines[0] == {"sentences": [], "selected": [], "input": "", "target": ""}


def test_random_follows_the_seed_and_differs_between_records(run):
    def choices(seed):
        lines = run([{"sentences": list("abcdefghij")}] * 40, "--strategy", "random", "--seed", seed)
        return [tuple(line["selected"]) for line in lines]

    first = choices(0)
    assert first == choices(0) != choices(1)
    assert len(set(first)) > 20
    assert {len(set(choice)) for choice in first} == {3}
    assert set().union(*first) == set(range(10))


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        ({"sentences": "One. Two."}, [], "in.jsonl, line 2: `sentences` must be a list of strings"),
        ({"sentences": ["One.", 2]}, [], "in.jsonl, line 2: `sentences` must be a list of strings"),
        ({"title": "One."}, [], "in.jsonl, line 2"),
        ({"text": "One."}, ["--ratio", 30], "--ratio must be at most 1"),
        ({"text": "One."}, ["--language", "xx"], "--language 'xx'"),
        ({"text": "One."}, ["--strategy", "best"], "--strategy must be one of"),
    ],
)
def test_bad_input_is_refused(run, record, flags, message):
    code, error = run([{"text": "Fine."}, record], *flags)
    assert code == 2
    assert message in error


def test_standard_input_in_an_ascii_locale_loads_no_torch():
    environment = {"PYTHONIOENCODING": "ascii", "PYTHONPROFILEIMPORTTIME": "1"}
    result = gapsum("select", "-", stdin=json.dumps({"text": "猫吃鱼。天黑了。猫爱鱼。"}), env=environment)
    assert json.loads(result.stdout)["target"] == "猫爱鱼。"
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numba" in imported
    assert not imported & {"torch", "deepspeed", "ray", "transformers"}
