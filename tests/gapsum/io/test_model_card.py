import pytest

from gapsum.io.models.model_card import render_card, save_card


def card(steps, score):
    table = f"| | ROUGE-1 |\n|-|{'-' * len(score)}:|\n| This model | {score} |"
    use = "Run this:\n\n```python\nimport gapsum\n\nprint(512)\n```\n\nThat is all."
    return render_card({"Origin": f"It was trained for {steps} steps.", "Scores": table, "Use": use})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("That is all.\n", "That is all.\nTrained for 8 steps on Zoë's mail.\n"),
        ("That is all.\n", "That is all.\n\n## Limits\n\nEnglish only.\n\n```python\n## Mine\n```\n"),
        ("## Scores", "A note between sections.\n\n## Scores"),
        (" steps.", " steps. That took 3 days."),
        ("|\n\n## Use", "|\n| My baseline | 5.00 |\n\n## Use"),
        ('tags: ["gapsum"]', 'tags: ["gapsum", "mail"]\nlicense: mit'),
        ("# A summarizer made with gapsum", "# Subject lines\n\nFor our team."),
    ],
)
def test_a_card_gets_its_new_figures_and_keeps_a_users_notes_in_their_place(tmp_path, old, new):
    assert old in card(8, "9.50")
    (path := tmp_path / "README.md").write_bytes(card(8, "9.50").replace(old, new).encode())
    for _ in range(2):
        save_card(str(tmp_path), card("1,200", "21.25"))
        assert path.read_bytes().decode() == card("1,200", "21.25").replace(old, new)


def test_a_card_that_the_user_wrote_stays_whole(tmp_path):
    (path := tmp_path / "README.md").write_bytes(mine := b"# Mine\r\n\r\n## Why\r\n\r\nCaf\xe9.\r\n")
    save_card(str(tmp_path), card(8, "9.50"))
    assert path.read_bytes().startswith(mine) and b"for 8 steps" in path.read_bytes()


def test_a_card_with_an_earlier_wording_is_not_doubled(tmp_path):
    (path := tmp_path / "README.md").write_text(card(8, "9.50"))
    later = card(9, "9.50").replace("import gapsum", "import gapsum, torch\nimport os").replace("all.", "all. Enjoy.")
    save_card(str(tmp_path), later)
    assert path.read_text() == later
