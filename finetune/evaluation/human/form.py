"""A sheet as one HTML file that needs no server. It saves the answers as CSV."""

from collections.abc import Iterator, Mapping, Sequence

from finetune.evaluation.human.key import LETTERS, Task
from finetune.reports.html import Html, joined, note, page, tag
from finetune.reports.results import grouped

_INSTRUCTIONS = {
    "rating": "Read each document, and rate each of its summaries from 1 (poor) to 5 (great).",
    "best-worst": "Read each document, and choose the best and the worst of its summaries.",
    "questions": "Answer each question from the summary alone. If the summary does not say, write: unknown",
}
_SCRIPT = """
const inputs = [...document.querySelectorAll("input")];
const chosen = () => inputs.filter(i => i.type == "radio" ? i.checked : i.value.trim());
const names = new Set(inputs.map(i => i.name));
const count = () => document.querySelector("output").textContent = `${chosen().length} of ${names.size} answered`;
try {  // Answers outlast a reload, where the browser allows it.
  for (const i of inputs) {
    const kept = localStorage.getItem(i.name);
    if (kept != null) i.type == "radio" ? i.checked = i.value == kept : i.value = kept;
  }
} catch {}
count();
document.addEventListener("input", event => { count(); localStorage.setItem(event.target.name, event.target.value); });
document.querySelector("button").addEventListener("click", event => {
  const given = new Map(chosen().map(i => [i.name, i.value]));
  const [items, columns] = [0, 1].map(side => [...new Set([...names].map(name => name.split(" ")[side]))]);
  const cell = text => '"' + text.replace(/^\\s*[=+@-]/, "'$&").replaceAll('"', '""') + '"';
  const rows = [["item", ...columns], ...items.map(i => [i, ...columns.map(c => given.get(`${i} ${c}`) ?? "")])];
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\\ufeff", ...rows.map(row => row.map(cell).join(",") + "\\r\\n")]));
  link.download = event.target.value;
  link.click();
});
"""


def form(task: Task, rater: int, lines: Sequence[Mapping[str, str]]) -> str:
    parts = [tag("h1", f"Rater {rater}"), tag("p", _INSTRUCTIONS[task])]
    parts += [note("At the end, press the button and hand in the file that it saves.")]
    texts = grouped(lines, lambda line: line["summary" if task == "questions" else "document"])
    for number, (text, members) in enumerate(texts.items(), 1):
        asked = (part for line in members for part in _asked(task, line))
        sides = tag("div", tag("p", text)), tag("div", *asked)
        parts += [tag("h3", f"{number} of {len(texts)}"), tag("div", *sides, css="form")]
    button = Html(
        f'<footer><button value="rater-{rater}-filled.csv">Save the answers</button><output></output></footer>'
    )
    return page(f"Rater {rater}", [*parts, button], script=_SCRIPT)


def _asked(task: Task, line: Mapping[str, str]) -> Iterator[Html]:
    code = line["item"]
    if task == "questions":
        yield tag("label", tag("p", line["question"]), Html(f'<input type="text" name="{code} answer">'))
    elif task == "rating":
        yield tag("p", line["summary"] or "(empty)")
        yield _choice(code, "rating", "12345")
    else:
        letters = [letter for letter in LETTERS if f"summary {letter}" in line]
        for letter in letters:
            yield from (tag("h4", letter), tag("p", line[f"summary {letter}"] or "(empty)"))
        yield from (_choice(code, column, letters) for column in ("best", "worst"))


def _choice(code: str, column: str, values: Sequence[str]) -> Html:
    buttons = (tag("label", Html(f'<input type="radio" name="{code} {column}" value="{it}">'), it) for it in values)
    return tag("fieldset", tag("legend", column.capitalize()), joined(buttons))
