// The list of storages.
"use strict";

const table = (() => {
  const ROWS = 25;
  const [columns, rows, more] = ["columns", "rows", "more"].map((id) => document.getElementById(id));
  const collator = new Intl.Collator("en", { numeric: true });
  const faint = (text) => element("span", { class: "faint" }, text);
  const name = ({ names, died }) => (names.length ? [code(names[0]), names.length > 1 && ` +${names.length - 1}`] : faint(died === null ? "no name" : "freed"));
  const COLUMNS = {
    id: { title: "id", class: "tight", key: (s) => s.id, cell: (s) => String(s.id) },
    size: { title: "size", class: "figure", key: (s) => s.nbytes, cell: (s) => formatBytes(s.nbytes) },
    kind: { title: "kind", class: "tight", key: (s) => s.layer, cell: (s) => [swatch(s.layer), s.layer] },
    name: { title: "name", class: "", key: (s) => s.names[0] ?? "", cell: name },
    shape: { title: "shape", class: "", key: (s) => s.shape, cell: (s) => faint(s.shape) },
    line: { title: "made or first used at", class: "", key: (s) => s.bornAt?.name ?? "", cell: (s) => quoteSite(s.bornAt) },
  };
  let listed = [];
  let selected = null;

  for (const [id, column] of Object.entries(COLUMNS)) {
    columns.append(element("th", { class: column.class }, element("button", { "data-sort": id }, column.title)));
  }
  more.addEventListener("click", () => listMore(4 * ROWS));

  // `order` is a column's id, with a minus for descending. Blanks go last either way.
  function sorted(storages, order) {
    const [id, sign] = order.startsWith("-") ? [order.slice(1), -1] : [order, 1];
    for (const button of columns.querySelectorAll("button")) button.parentElement.ariaSort = button.dataset.sort !== id ? null : sign > 0 ? "ascending" : "descending";
    if (!Object.hasOwn(COLUMNS, id)) return storages;
    const compare = (a, b) => (a === b ? 0 : (a === "") - (b === "") || sign * (typeof a === "number" ? a - b : collator.compare(a, b)));
    return [...storages].sort((a, b) => compare(COLUMNS[id].key(a), COLUMNS[id].key(b)));
  }

  // Clicks on a heading go through its two directions, and then back to the page's own order.
  function orderAfter(order, id) {
    const cycle = id === "size" ? ["-size", "size", ""] : [id, `-${id}`, ""];
    return cycle[(cycle.indexOf(order) + 1) % cycle.length];
  }

  function show(storages, order) {
    listed = sorted(storages, order);
    rows.replaceChildren();
    listMore(ROWS);
  }

  function listMore(count) {
    for (const storage of listed.slice(rows.children.length, rows.children.length + count)) {
      const cells = Object.values(COLUMNS).map((column) => element("td", { class: column.class }, column.cell(storage)));
      rows.append(element("tr", { "data-storage": storage.id, tabindex: 0 }, cells));
    }
    more.hidden = rows.children.length === listed.length;
    select(selected);
  }

  function select(storage) {
    selected = storage;
    for (const row of rows.children) row.classList.toggle("selected", row.dataset.storage === String(storage?.id));
  }

  return { show, select, orderAfter };
})();
