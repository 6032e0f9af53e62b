"use strict";
// A click on a column's name sorts by it, and another turns that round. What is no number goes last.

function numberIn(cell) {
  return parseFloat(cell.textContent.replaceAll(",", "").replace("inf", "Infinity"));
}

function sortBy(head) {
  const [body, column] = [head.closest("table").tBodies[0], head.cellIndex];
  const sign = head.ariaSort === "ascending" ? -1 : 1;
  const byText = new Intl.Collator("en", { numeric: true }).compare;
  const byNumber = (a, b) => isNaN(a) - isNaN(b) || sign * (a - b) || 0;
  const order = head.classList.contains("r")
    ? (a, b) => byNumber(numberIn(a), numberIn(b))
    : (a, b) => sign * byText(a.textContent, b.textContent);
  body.append(...[...body.rows].sort((a, b) => order(a.cells[column], b.cells[column])));
  for (const other of head.parentElement.cells) other.ariaSort = null;
  head.ariaSort = sign > 0 ? "ascending" : "descending";
}

for (const head of document.querySelectorAll(".sorts th")) head.onclick = () => sortBy(head);
