// Sorts a table by the heading that is clicked, and fits it to the screen and to paper.

// A minus sign counts only where it cannot be a hyphen, as it is in "checkpoint-500".
const NUMBER = /((?:(?<![\p{L}\d])[-−])?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?(?:e[-+]?\d+\b)?)/u;

// What a cell sorts by: its value, or else its text and the numbers in it by turns. An empty cell gives null.
function sortKey(cell) {
  const value = Number(cell.dataset.value?.replace("inf", "Infinity"));
  if (!Number.isNaN(value)) return ["", value];
  const text = cell.firstChild?.data;
  if (!text) return null;
  const asNumber = (part) => Number(part.replaceAll(",", "").replace("−", "-"));
  return text.split(NUMBER).map((part, index) => (index % 2 ? asNumber(part) : part));
}

function compareKeys(one, other) {
  for (let index = 0; index < Math.min(one.length, other.length); index++) {
    const order = index % 2 ? one[index] - other[index] : one[index].localeCompare(other[index], "en");
    if (order) return order;
  }
  return one.length - other.length;
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const hint = heading.closest(".fold").querySelector(".sorting");
  if (hint) hint.textContent = `${sign > 0 ? "↑ marks a rising" : "↓ marks a falling"} order. A heading sorts by its column.`;
  const rows = [...body.rows].map((row) => ({ row, key: sortKey(row.cells[heading.cellIndex]) }));
  const filled = rows.filter(({ key }) => key).sort((one, other) => sign * compareKeys(one.key, other.key));
  const empty = rows.filter(({ key }) => !key);
  body.append(...[...filled, ...empty].map(({ row }) => row));
}

for (const heading of document.querySelectorAll(".sortable th")) heading.addEventListener("click", () => sortBy(heading));

// A table that is too wide is set tighter and drops its swept keys, which the names hold too.
// If that is not enough, each row wraps into a block.
function fitTable(table) {
  const fits = () => table.offsetWidth <= table.parentNode.clientWidth;
  table.classList.remove("tight", "wrapped");
  if (!fits()) table.classList.add("tight");
  if (fits()) return;
  const headings = [...table.tHead.rows[0].cells].map((heading) => heading.textContent);
  for (const cell of table.querySelectorAll("td")) cell.dataset.heading = headings[cell.cellIndex];
  table.classList.add("wrapped");
}

function fitTables(parent = document) {
  for (const table of parent.querySelectorAll(".fold[open] .sortable")) fitTable(table);
}

// A phone's height changes while it scrolls, and fitting the tables again would move the page.
let fittedWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== fittedWidth) fitTables();
  fittedWidth = innerWidth;
});
addEventListener("toggle", ({ target }) => fitTables(target), true);
fitTables();
