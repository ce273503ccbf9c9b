"""Copies and threads stay on one side of every split and fold that gapsum draws."""

import email.message
import itertools
import mailbox
import random
import re
from collections import Counter

import pytest
from prose import documents, write_jsonl

from finetune.data.dataset import SplitSettings, fold_dataset, fold_numbers, load_dataset
from gapsum.runtime.errors import GapsumError


def distinct(count, seed=0):
    """Rows of 30 words that have nothing in common."""
    rng = random.Random(seed)
    words = sorted({word for text in documents(60) for word in re.findall("[a-z]+", text.lower())})
    return [
        {"id": f"{seed}.{n}", "document": " ".join(rng.sample(words, 30)) + ".", "summary": f"Topic {seed} of {n}"}
        for n in range(count)
    ]


def load(tmp_path, rows, **settings):
    return load_dataset(str(write_jsonl(tmp_path / "rows.jsonl", rows)), SplitSettings(**settings))


def sizes(dataset):
    return tuple(map(len, dataset.splits.values()))


def fold_splits(dataset, folds=5):
    return [fold_dataset(dataset, folds, fold).splits["test"] for fold in range(1, folds + 1)]


def divided(splits):
    """The families that are in several splits. A family's ids are the same up to a slash."""
    families = [{row.id.partition("/")[0] for row in split} for split in splits]
    return {family for one, other in itertools.combinations(families, 2) for family in one & other}


def changed_word(text):
    words = text.split()
    return " ".join([*words[:15], "Tuesday", *words[16:]])


RELATIVES = {
    "the same": lambda row: {"document": row["document"]},
    "white space": lambda row: {"document": " " + row["document"].replace(" ", "\xa0\n")},
    "lost spaces": lambda row: {"document": row["document"].replace(" ", "")},
    "case and marks": lambda row: {"document": row["document"].upper().replace(".", "!”")},
    "full width": lambda row: {"document": row["document"].replace("a", "ａ")},
    "a word": lambda row: {"document": changed_word(row["document"])},
    "a signature": lambda row: {"document": f"FYI\n{row['document']}\nSent from my phone"},
    "the subject": lambda row: {"summary": row["summary"]},
    "a reply": lambda row: {"summary": f"RE: Fwd:  {row['summary'].lower()}"},
    "a list": lambda row: {"summary": f"[users] AW[2]: [EXTERNAL] {row['summary']} (fwd)"},
    "another script": lambda row: {"summary": f"回复：Отв: {row['summary']}"},
    "a column of subjects": lambda row: {"subject": f"Re: {row['subject']}"},
}


@pytest.mark.parametrize("kind", RELATIVES)
def test_relatives_share_their_split_and_their_fold(tmp_path, kind):
    rows = [row | {"subject": f"About {row['id']}"} for row in distinct(100)]
    relatives = [
        other | RELATIVES[kind](row) | {"id": f"{row['id']}/2"}
        for row, other in zip(rows, distinct(100, 1), strict=True)
    ]
    dataset = load(tmp_path, rows + relatives)
    assert (sizes(dataset), divided(dataset.splits.values())) == ((160, 20, 20), set())
    folds = fold_splits(dataset)
    assert (list(map(len, folds)), divided(folds)) == ([40] * 5, set())


def threads(count, length, seed=0):
    return [
        row | {"id": f"{seed}.{n // length}/{n}", "summary": "Re: " * (n % length) + f"Plan {seed} {n // length}"}
        for n, row in enumerate(distinct(count * length, seed))
    ]


def test_a_chain_of_a_copy_and_a_thread_is_one_group(tmp_path):
    rows = threads(40, 2)
    copies = [row | {"id": f"{row['id']}c", "summary": f"Other {row['id']}"} for row in rows[1::2]]
    dataset = load(tmp_path, rows + copies)
    assert (sizes(dataset), divided(dataset.splits.values())) == ((96, 12, 12), set())


def test_the_threads_of_a_mailbox(tmp_path):
    box = mailbox.mbox(tmp_path / "inbox.mbox")
    for row in threads(20, 3):
        message = email.message.EmailMessage()
        message["Subject"], message["Message-ID"] = row["summary"], f"<{row['id']}>"
        message.set_content(row["document"])
        box.add(message)
    box.close()
    dataset = load_dataset(str(tmp_path / "inbox.mbox"), SplitSettings())
    assert (sizes(dataset), divided(dataset.splits.values())) == ((48, 6, 6), set())


def test_given_sizes_are_met_where_whole_groups_allow(tmp_path):
    dataset = load(tmp_path, threads(20, 4) + distinct(20, 1), test_size=0.25, validation_size=7)
    assert (sizes(dataset), divided(dataset.splits.values())) == ((68, 7, 25), set())
    dataset = load(tmp_path, threads(4, 10))
    assert (sizes(dataset), divided(dataset.splits.values())) == ((20, 10, 10), set())
    assert "test has 10 rows and not 4" in " ".join(dataset.notes)
    with pytest.raises(GapsumError, match="only 4 different documents or threads"):
        fold_numbers(dataset, 5)


@pytest.mark.parametrize(("given", "drawn"), [("test", "validation"), ("validation", "test")])
def test_a_part_that_is_taken_from_training_shares_no_thread_with_the_others(tmp_path, given, drawn):
    rows = threads(30, 3)
    write_jsonl(tmp_path / f"{given}.jsonl", rows[:60:3])
    write_jsonl(tmp_path / "train.jsonl", [row for row in rows if row not in rows[:60:3]])
    splits = load_dataset(str(tmp_path), SplitSettings()).splits
    assert [row.id for row in splits[given]] == [row["id"] for row in rows[:60:3]]
    assert len(splits[drawn]) == 6
    assert divided([splits[drawn], [*splits["train"], *splits[given]]]) == set()


def test_rows_without_relatives_are_drawn_as_under_the_first_rules(tmp_path):
    rows = [row | {"subject": f"Class {n % 20}"} for n, row in enumerate(distinct(60))]
    assert load(tmp_path, rows).fingerprint == load(tmp_path, rows, split_rules=1).fingerprint


def test_a_giant_subject_stays_in_training_and_is_dealt_over_the_folds(tmp_path):
    dataset = load(tmp_path, threads(50, 4) + [row | {"summary": "Hello"} for row in distinct(200, 1)])
    assert (sizes(dataset), divided(dataset.splits.values())) == ((320, 40, 40), set())
    assert Counter(row.references for row in dataset.splits["train"])["Hello",] == 200
    folds = fold_splits(dataset)
    assert (list(map(len, folds)), divided(folds)) == ([80] * 5, set())
    assert "too many rows share" in fold_dataset(dataset, 5, 1).notes[-1]


def test_a_subject_that_nearly_all_rows_have_is_no_thread(tmp_path):
    hellos = [row | {"summary": "Hello"} for row in distinct(130, 1)]
    dataset = load(tmp_path, threads(10, 2) + hellos + [row | {"id": f"{row['id']}/2"} for row in hellos[:50]])
    assert (sizes(dataset), divided(dataset.splits.values())) == ((160, 20, 20), set())
    assert "too many rows share" in " ".join(dataset.notes)
    assert sizes(load(tmp_path, hellos[:10])) == (8, 1, 1)


def test_a_word_of_thanks_in_every_thread_does_not_join_them_all(tmp_path):
    rows = [row | {"document": "Thanks!"} if n % 3 == 2 else row for n, row in enumerate(threads(100, 3))]
    dataset = load(tmp_path, rows)
    assert (sizes(dataset), divided(dataset.splits.values())) == ((240, 30, 30), set())


def test_exact_copies_are_never_divided_and_leave_other_rows_to_train_on(tmp_path):
    copies = [distinct(1, 1)[0] | {"id": f"copy/{n}"} for n in range(460)]
    dataset = load(tmp_path, distinct(40) + copies)
    assert (sizes(dataset), divided(dataset.splits.values())) == ((480, 10, 10), set())


@pytest.mark.realdata
def test_no_held_out_e_mail_or_subject_of_aeslc_is_trained_on(real_data):
    dataset = load_dataset(str(real_data / "aeslc/train.jsonl.gz"), SplitSettings())
    assert sizes(dataset) == (11_548, 1_444, 1_444)
    for text_of in (lambda row: row.document, lambda row: row.references[0]):
        texts = [{re.sub(r"\W", "", text_of(row).lower()) for row in split} - {""} for split in dataset.splits.values()]
        assert not any(one & other for one, other in itertools.combinations(texts, 2))
