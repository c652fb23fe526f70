
"use strict";
const collator = new Intl.Collator("en", { numeric: true });

// A difference that is not finite is the largest there is; an empty cell comes last.
function size(cell) {
  const text = cell.dataset.value;
  if (text === "") return -Infinity;
  return Number.isNaN(Number(text)) ? Number.MAX_VALUE : Number(text);
}

for (const box of document.querySelectorAll(".sortable")) {
  const body = box.querySelector("tbody");
  const rows = [...body.rows];
  const headings = [...box.querySelectorAll("th")];

  headings.forEach((heading, column) => heading.addEventListener("click", () => {
    const numeric = heading.classList.contains("number");
    const descending = heading.hasAttribute("aria-sort") ? heading.getAttribute("aria-sort") === "ascending" : numeric;
    for (const other of headings) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const keyed = rows.map(row => [numeric ? size(row.cells[column]) : row.cells[column].textContent, row]);
    const order = numeric ? (a, b) => (a > b) - (a < b) : collator.compare;
    keyed.sort(([a], [b]) => (descending ? order(b, a) : order(a, b)));
    body.replaceChildren(...keyed.map(([, row]) => row));
  }));

  const texts = rows.map(row => [...row.cells].map(cell => cell.textContent).join(" ").toLowerCase());
  box.querySelector("input")?.addEventListener("input", event => {
    const wanted = event.target.value.toLowerCase().split(/\s+/);
    rows.forEach((row, i) => { row.hidden = !wanted.every(word => texts[i].includes(word)); });
    box.querySelector("output").value = `${rows.filter(row => !row.hidden).length} of ${rows.length}`;
  });
}
