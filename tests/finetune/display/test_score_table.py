from finetune.display.score_table import ScoreRow, ScoreTable, format_interval, format_score

SCORES = {"rouge1": 31.5, "support": 0.5, "intervals": {"rouge1": [30, 33], "support": [0.25, 0.75]}}


def test_systems_get_a_column_for_each_metric_that_any_of_them_has():
    lead = {"rouge1": 9, "intervals": {"rouge1": [8, 10]}}
    assert ScoreTable.of_systems("System", {"mine": SCORES, "LEAD-1": lead}).as_text().splitlines() == [
        "System                 ROUGE-1              Support",
        "mine    31.50 (30.00 to 33.00)  0.50 (0.25 to 0.75)",
        "LEAD-1    9.00 (8.00 to 10.00)                    -",
    ]


def test_each_format_escapes_the_cells():
    rows = [ScoreRow(["<b>|\x1b"], SCORES, format_score, extras={"MB": "7"}), ScoreRow(["b"], {})]
    table = ScoreTable(["System"], rows, ["rouge1"], ["MB"])
    assert table.rows[1] == ["b", "-", ""]
    assert table.as_text().splitlines()[1].split() == ["<b>|", "31.50", "7"]
    assert table.as_markdown().splitlines()[1:3] == ["| --- | ---: | ---: |", "| \\<b\\>\\|\x1b | 31.50 | 7 |"]
    assert '<tr><td>&lt;b&gt;|\x1b</td><td class="number">31.50</td><td class="number">7</td></tr>' in table.as_html()


def test_a_transposed_table_has_a_line_for_each_metric():
    rows = [ScoreRow(["F1"], SCORES, format_score), ScoreRow(["95% interval"], SCORES, format_interval)]
    assert ScoreTable([""], rows, ["rouge1"]).transposed().as_text().splitlines() == [
        "            F1    95% interval",
        "ROUGE-1  31.50  30.00 to 33.00",
    ]
