// Search, sorting and paging. Rows past the first page are hidden, so a long table opens at once.
for (const listing of document.querySelectorAll(".listing")) {
  const body = listing.querySelector("tbody");
  const search = listing.querySelector("input");
  const more = listing.querySelector(".more");
  const original = [...body.rows];
  const page = Number(more.dataset.rows);
  const texts = new Map();
  let limit = page;

  const cellText = (cell) => (cell.querySelector("summary") ?? cell).textContent.trim();

  const rowText = (row) => {
    if (!texts.has(row)) texts.set(row, [...row.cells].map(cellText).join(" ").toLowerCase());
    return texts.get(row);
  };

  const show = () => {
    const words = (search?.value ?? "").toLowerCase().split(/\s+/).filter(Boolean);
    let matches = 0;
    for (const row of [...body.rows]) {
      const match = words.every((word) => rowText(row).includes(word));
      matches += match;
      row.hidden = !match || matches > limit;
    }
    more.hidden = matches <= limit;
    if (search) listing.querySelector("output").value = tally(words.length ? matches : null);
  };

  const tally = (matches) => {
    const count = (number) => number.toLocaleString("en");
    const held = `${count(original.length)} ${original.length === 1 ? "row" : "rows"}`;
    const missing = Number(listing.dataset.total) - original.length;
    const rest = missing ? ` in this page; ${count(missing)} more are not searched` : "";
    return matches === null ? held : `${count(matches)} of ${held}${rest}`;
  };

  // A blank cell has the key null.
  const sortKey = (cell) => {
    const text = cellText(cell);
    const order = cell.querySelector(":scope > [data-order]")?.dataset.order;
    if (order) return Number(order);
    if (!cell.classList.contains("n")) return text || null;
    const number = parseFloat(text.replace("inf", "Infinity"));
    return text === "nan" ? Infinity : Number.isNaN(number) ? null : number;
  };

  const collator = new Intl.Collator(undefined, { numeric: true });
  const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));

  // Clicks go from descending to ascending, and back to the report's own order.
  const sortBy = (header) => {
    const order = { null: "descending", descending: "ascending" }[header.getAttribute("aria-sort")];
    for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
    const keyed = original.map((row) => [sortKey(row.cells[header.cellIndex]), row]);
    if (order) {
      header.setAttribute("aria-sort", order);
      const sign = order === "ascending" ? 1 : -1;
      const blanksLast = (a, b) => (a === null) - (b === null);
      keyed.sort(([a], [b]) => (a === null || b === null ? blanksLast(a, b) : sign * compare(a, b)));
    }
    body.append(...keyed.map(([, row]) => row));
    show();
    listing.querySelector(".scroll").scrollTop = 0;
  };

  for (const header of listing.querySelectorAll("th")) header.onclick = () => sortBy(header);
  search?.addEventListener("input", () => { limit = page; show(); });
  more.onclick = () => { limit += 5 * page; show(); };
  // After Back, the browser refills the search box, with no input event, around this moment.
  addEventListener("pageshow", () => setTimeout(show));
  show();

  // A record's name stays in view while its other columns scroll.
  const name = listing.querySelector("#records th.name");
  if (name) for (const row of original) row.cells[name.cellIndex].classList.add("name");
}
