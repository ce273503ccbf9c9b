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
  const cell = text => '"' + text.replace(/^\s*[=+@-]/, "'$&").replaceAll('"', '""') + '"';
  const rows = [["item", ...columns], ...items.map(i => [i, ...columns.map(c => given.get(`${i} ${c}`) ?? "")])];
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", ...rows.map(row => row.map(cell).join(",") + "\r\n")]));
  link.download = event.target.value;
  link.click();
});
