// Each input is named "ITEM COLUMN", after its row and column in the CSV sheet.
const inputs = [...document.querySelectorAll("input")];
const names = new Set(inputs.map(input => input.name));

function answeredInputs() {
  return inputs.filter(input => input.type == "radio" ? input.checked : input.value.trim());
}

function showProgress() {
  document.querySelector("output").textContent = `${answeredInputs().length} of ${names.size} answered`;
}

function restoreAnswers() {
  for (const input of inputs) {
    const stored = localStorage.getItem(input.name);
    if (stored == null) continue;
    if (input.type == "radio") {
      input.checked = input.value == stored;
    } else {
      input.value = stored;
    }
  }
}

function csvCell(text) {
  // The apostrophe keeps a spreadsheet from running text that starts like a formula.
  const escaped = text.replace(/^\s*[=+@-]/, "'$&").replaceAll('"', '""');
  return `"${escaped}"`;
}

function answersAsCsv() {
  const answers = new Map(answeredInputs().map(input => [input.name, input.value]));
  const items = new Set();
  const columns = new Set();
  for (const name of names) {
    const [item, column] = name.split(" ");
    items.add(item);
    columns.add(column);
  }
  const rows = [["item", ...columns]];
  for (const item of items) {
    const cells = [...columns].map(column => answers.get(`${item} ${column}`) ?? "");
    rows.push([item, ...cells]);
  }
  return rows.map(row => row.map(csvCell).join(",") + "\r\n").join("");
}

try {
  restoreAnswers();
} catch {
  // A browser may forbid local storage. The form still works, but a reload loses the answers.
}
showProgress();

document.addEventListener("input", event => {
  showProgress();
  localStorage.setItem(event.target.name, event.target.value);
});

document.querySelector("button").addEventListener("click", event => {
  const link = document.createElement("a");
  // Excel reads the file as UTF-8 only if it has a byte-order mark.
  link.href = URL.createObjectURL(new Blob(["\ufeff", answersAsCsv()]));
  link.download = event.target.value;
  link.click();
});
