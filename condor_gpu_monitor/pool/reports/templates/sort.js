"use strict";
const collator = new Intl.Collator(undefined, { numeric: true });

function compare(one, other, direction) {
  const [a, b] = [one.dataset.value, other.dataset.value];
  // What is missing goes last, whichever the direction.
  if (a === "" || b === "") return (a === "") - (b === "");
  return direction * (a && b ? a - b : collator.compare(one.textContent, other.textContent));
}

for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => {
    const before = header.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : header.classList.contains("number");
    for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const body = header.closest("table").tBodies[0];
    const column = header.cellIndex;
    const rows = [...body.rows].sort((a, b) => compare(a.cells[column], b.cells[column], descending ? -1 : 1));
    for (const row of rows) body.append(row);
  });
}
