import base64
import csv
import io
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure
from sweeps import ROW, add_cell

from finetune.reports.plots import rouge_plot
from finetune.reports.sweeps.results import SweepScores
from finetune.reports.sweeps.results_table import cells_csv, sweep_table
from finetune.reports.sweeps.sweep_folder import SweepFolder
from gapsum.cli import main


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)

    def plot_texts(self):
        images = [base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")) for source in self.sources]
        return {text for image in images for text in ElementTree.fromstring(image).itertext()}


def results_of(path):
    return SweepScores(SweepFolder(str(path)))


def test_validation_alone_chooses_the_grid_point(tmp_path):
    # (rate, test scores, criteria): the best on test, the best mean validation, and a lucky one that lost a seed.
    for rate, scores, criteria in [(1, (90, 90), (1, 5)), (2, (10, 14), (3, 2)), (3, (50, None), (0.1, 0.1))]:
        for seed in (0, 1):
            add_cell(tmp_path, scores[seed], criterion=criteria[seed], seed=seed, grid={"learning_rate": rate})
    results = results_of(tmp_path)
    assert sweep_table(results).rows[1] == [
        "mail",
        "m",
        "10",
        "2",
        *["12.00 ± 2.83"] * 4,
        "50.00 to 50.00",
        "learning-rate=2",
    ]
    cells = list(csv.DictReader(io.StringIO(cells_csv(results))))
    assert [cell["chosen"] for cell in cells] == list("001100")
    assert cells[-1]["status"] == "unfinished"
    assert not results.notes


@pytest.mark.parametrize("criterion", [None, 2.0])
def test_a_grid_that_validation_cannot_decide_shows_its_first_point_and_says_so(tmp_path, criterion):
    for beams, score in [(1, 5), (4, 50)]:
        add_cell(tmp_path, score, criterion=criterion, grid={"beams": beams})
    results = results_of(tmp_path)
    assert results.rows[0].mean("rouge1") == 5
    assert "the first is shown" in results.notes[0]


def test_big_patent_is_plotted_beside_the_score_on_the_hubs_cased_text(tmp_path):
    add_cell(tmp_path, 20, examples=10, seed=0, dataset="big_patent", known="big_patent")
    rouge_plot("big_patent", results_of(tmp_path).rows, {}).draw(figure := Figure())
    published = [line for axes in figure.axes for line in axes.lines if "on cased text" in line.get_gid()]
    assert [line.get_ydata()[0] for line in published] == [52.29, 33.08, 41.66]


def test_the_plot_has_the_means_lead_and_published_scores(tmp_path):
    for examples, seed, score in [(100, 0, 20), (100, 1, 30), (0, None, 4), (10, 0, 9)]:
        add_cell(tmp_path, score, examples=examples, seed=seed, dataset="xsum", known="xsum")
    figure = Figure()
    rouge_plot("xsum", (results := results_of(tmp_path)).rows, *results.baselines.values()).draw(figure)
    axes = figure.axes[0]
    lines = {line.get_gid(): list(line.get_ydata()) for line in axes.lines}
    assert (lines.pop("m"), lines.pop("LEAD-1")) == ([4, 9, 25], [50, 50])
    assert all(name.startswith("published") for name in lines)
    assert [19.27] in lines.values()
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0", "10", "100"]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(25 + 50**0.5)


def test_users_text_stays_text(tmp_path):
    markup, model, dataset = "<script>alert('&amp;')</script>", r"_$\oops$ <b>|日本", "=1+1"
    row = ROW | {"document": f"{markup} a", "prediction": f"{markup} b", "reference": [f"{markup} c", "d \ud800"]}
    add_cell(tmp_path, 5, criterion=-3.0, dataset=dataset, model=model, row=row)
    add_cell(tmp_path, None, dataset=dataset, model=model, seed=1, failure=f"@{markup}")
    assert main(["report", str(tmp_path)]) == 0
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"script", "b", "link"}
    assert {f"{markup} a", f"{markup} b", f"{markup} c", model, "1 of 2"} <= set(page.texts)
    assert model in page.plot_texts()
    results = results_of(tmp_path)
    good, failed = csv.DictReader(io.StringIO(cells_csv(results)))
    assert (good["dataset"], failed["error"], good["validation_criterion"]) == ("'=1+1", f"'@{markup}", "-3.0")
    assert r"| \_\$\\oops\$ \<b\>\|日本 |" in sweep_table(results).as_markdown()


def test_runs_are_compared_whether_finished_or_not(tmp_path, capsys):
    runs = add_cell(tmp_path, 31.5, known="xsum"), add_cell(tmp_path, None, seed=1)
    out = tmp_path / "both.html"
    assert main(["report", *map(str, runs), f"--out={out}"]) == 0
    assert capsys.readouterr().out == f"{out}\n"
    page = Page(out)
    assert {"31.50", "This run is unfinished at step 2 of 9.", "Novel words, %", "45.20"} <= set(page.texts)
    assert {run.name for run in runs} <= page.plot_texts()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone"], "does not exist"),
        (["."], "neither a run nor a sweep"),
        (["model"], "not in the format 'gapsum-run'"),
        (["model/config.json"], "is a file, where a folder is needed"),
        ([".", "--out", "model/config.json"], "must end in .html"),
    ],
)
def test_bad_input_gets_a_message(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_terminal_gets_documents_summaries_and_scores(tmp_path, capsys):
    hostile = ROW | {"prediction": "Red \x1b[31m text."}
    runs = [add_cell(tmp_path, 31.5, model="tuned"), add_cell(tmp_path, 2.25, model="scratch", row=hostile)]
    assert main(["report", *map(str, runs), f"--out={tmp_path}/r.html", "--show=3"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line]
    assert lines[:2] == [["Document", "7", *ROW["document"].split()], ["Reference", "One", "three."]]
    assert [line[1:] for line in lines[2:4]] == [["One", "two."], ["Red", "[31m", "text."]]
    assert [line[1] for line in lines[5:8]] == ["31.50", "2.25", "50.00"]
    assert (lines[7][0], lines[8]) == ("LEAD-1", [f"{tmp_path}/r.html"])


def test_credentials_in_a_runs_settings_stay_out_of_the_page(tmp_path):
    run = add_cell(tmp_path, 31.5)
    config = json.loads((run / "config.json").read_text())
    url = "https://ann:secret@example.org/mail.csv?token=secret"
    config["settings"]["init"] = config["derived"]["dataset"]["name"] = url
    (run / "config.json").write_text(json.dumps(config))
    assert main(["report", str(run)]) == 0
    page = (run / "report.html").read_text()
    assert "https://example.org/mail.csv" in page and "secret" not in page


def test_a_cell_of_the_first_release_was_given_none_of_the_later_settings(tmp_path):
    add_cell(tmp_path, 1, examples=0, seed=None)
    add_cell(tmp_path, 2, grid={"lora": 4})
    untrained, trained = SweepFolder(str(tmp_path)).cells.values()
    assert untrained.shared == dict.fromkeys(["gap_marks", "repetition_penalty", "prompt"])  # It decodes too.
    assert trained.shared["schedule"] is None and "lora" not in trained.shared
