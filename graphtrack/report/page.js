// Every action makes a new state, and `render` makes the whole page agree with it.
// Filters choose what is charted, the search picks out part of that, and the panel shows one of what is left.
"use strict";

(async () => {
  const control = (id) => document.getElementById(id);
  const admitted = (storages, active) => storages.filter((storage) => active.every((filter) => filter.admits(storage)));
  let state = null;
  // What `render` derives from the state.
  let [charted, peak, found, way, active, listed, excluded, selected] = [];
  let typing;

  function render(next) {
    const previous = state;
    const changed = (...keys) => !previous || keys.some((key) => previous[key] !== next[key]);
    clearTimeout(typing);
    state = next;
    filters.show(state);
    const [capture, pool] = [filters.chosen(state.capture, run.captures), filters.chosen(state.pool, run.pools)];
    if (changed("device", "capture", "pool", "hide")) drawChart(capture, pool, !changed("device", "capture", "pool"));
    if (changed("search")) found = state.search.trim() ? search(state.search) : null;
    if (changed("device", "capture", "pool", "hide", "when", "search", "way", "sort")) list(pool);

    const clicked = filters.chosen(state.storage, run.storages);
    selected = charted.includes(clicked) ? clicked : found || !(pool || capture) ? listed[0] : undefined;
    chart.select(selected);
    table.select(selected);
    if (selected) details.showStorage(selected);
    else if (found) details.showNothing(way ? "The filters hide all that matches." : "Nothing matches the search.", found.hazards);
    else if (capture) details.showGraph(capture);
    else if (pool) details.showPool(pool);
    else details.showNothing(run.ranked.length ? "The filters hide them all." : "This recording has no storages.");
    for (const row of document.querySelectorAll("tr[data-pool]")) row.classList.toggle("selected", row.dataset.pool === state.pool);
  }

  function drawChart(capture, pool, keepsZoom) {
    charted = admitted(run.ranked, filters.charting(state));
    // Empty segments would dwarf a small run's storages, so only a pool's own view has them.
    const isUsed = ({ address, nbytes }) => charted.some((s) => address <= s.address && s.address < address + nbytes);
    const inUse = () => [...run.pools.values()].filter((each) => each.device === state.device).flatMap((each) => each.segments).filter(isUsed);
    const segments = filters.hidden(state).includes("reserved") ? [] : (pool?.segments ?? inUse());
    const { left, right } = capture && capture.left < capture.right ? capture : { left: 0, right: run.end };
    peak = chart.draw({ storages: charted, segments, left, right }, keepsZoom);
    control("peak").textContent = `What is charted peaks at ${formatBytes(peak.y)}.`;
  }

  function list(pool) {
    way = found?.ways.find((each) => each.name === state.way) ?? found?.ways[0];
    active = [...filters.charting(state), ...filters.timing(state, peak.x)];
    const matches = found ? (way?.storages ?? []) : run.ranked;
    listed = admitted(matches, active);
    const isListed = new Set(listed);
    excluded = matches.filter((storage) => !isListed.has(storage));
    chart.highlight((storage) => isListed.has(storage));
    table.show(listed, state.sort);
    control("count").replaceChildren(element("span", {}, tellMatches(), tellExcluded(), tellOtherWays(), pool && element("div", {}, describe.pool(pool))));
  }

  function tellMatches() {
    if (found && !way) {
      const hazards = found.hazards.length ? `, but ${plural(found.hazards.length, "hazard")} with no storage ${found.hazards.length > 1 ? "do" : "does"}` : "";
      return element("b", { class: "warning" }, `No storage matches “${shorten(state.search.trim(), 60)}”${hazards}.`);
    }
    return element("b", {}, `${listed.length.toLocaleString("en")} of ${plural(run.ranked.length, "storage")}${way ? `, by ${way.name}` : ""}.`);
  }

  function tellExcluded() {
    if (!excluded.length) return null;
    const names = active.filter((filter) => !excluded.every(filter.admits)).map((filter) => filter.name);
    const sentence = `${excluded.length.toLocaleString("en")} more ${found ? "found " : ""}outside the filters (${names.join(", ")}).`;
    const [{ device }] = nearestExcluded();
    const button = element("button", { "data-excluded": "" }, device === state.device ? "Show them" : `Go to ${device}`);
    return [" ", element("span", { class: found ? "warning" : "faint" }, sentence), " ", button];
  }

  function tellOtherWays() {
    const others = found?.ways.filter((each) => each !== way) ?? [];
    const button = ({ name, storages }) => [" ", element("button", { "data-way": name }, `${name} (${storages.length.toLocaleString("en")})`)];
    return others.length > 0 && [element("span", { class: "faint" }, " Or by"), others.map(button)];
  }

  // The chart has room for one device.
  function nearestExcluded() {
    const { device } = excluded.find((storage) => storage.device === state.device) ?? excluded[0];
    return excluded.filter((storage) => storage.device === device);
  }

  function showExcluded() {
    render({ ...filters.admitting(state, active, nearestExcluded()), storage: "" });
  }

  function select(storage) {
    const isFound = !found || way?.storages.includes(storage);
    render({ ...filters.admitting(state, active, [storage]), ...(!isFound && { search: "", way: "" }), storage: String(storage.id) });
    chart.bringIntoView(storage);
    details.raise();
  }

  // A dimmed box may be looked at with the search left as it is: each double-click starts with a click.
  function tap(storage) {
    render({ ...state, storage: String(storage.id) });
    details.raise();
  }

  function choose(key, value) {
    if (key === "hide") render({ ...state, hide: value });
    else if (key === "when") render({ ...state, when: value, storage: "" });
    else render(filters.choosing(state, key, value));
  }

  // A link to a pool or a graph asks for all of it.
  function open(key, value) {
    render(filters.choosing({ ...state, search: "", way: "", capture: "", pool: "" }, key, value));
    details.raise();
    scrollToChart();
  }

  // As much of the chart's panel as fits, and its boxes in any case.
  function scrollToChart() {
    for (const id of ["explorer", "boxes"]) control(id).scrollIntoView({ block: "nearest" });
  }

  function searchNow() {
    if (control("search").value === state.search) return;
    render({ ...state, search: control("search").value, way: "", storage: "" });
    if (found) chart.bringIntoView(selected);
  }

  // By the `data-` attribute of what was clicked.
  const ACTIONS = {
    storage(id, target) {
      select(run.storages.get(Number(id)));
      // A row stays where it is, so that the next can be clicked. The panel is beside it or under it.
      if (target.matches("tr")) target.scrollIntoView({ block: "nearest" });
      else scrollToChart();
    },
    zoom(id) {
      chart.zoomTo(run.storages.get(Number(id)));
      scrollToChart();
    },
    way(name) {
      render({ ...state, way: name, storage: "" });
      chart.bringIntoView(selected);
    },
    pool: (id) => open("pool", id),
    capture: (id) => open("capture", id),
    sort: (id) => render({ ...state, sort: table.orderAfter(state.sort, id) }),
    excluded: showExcluded,
    close: details.lower,
  };

  function activate(clicked) {
    const target = clicked.closest("button, tr");
    for (const [name, value] of Object.entries(target?.dataset ?? {})) ACTIONS[name](value, target);
  }

  for (const node of document.querySelectorAll("h2 small, .card h3, h2.pinned:not(:has(small))")) node.lastChild.replaceWith(...withCode(node.lastChild.textContent));
  for (const node of document.querySelectorAll(".card .source code")) node.replaceWith(code(node.textContent));
  await chart.start(tap);
  filters.build(choose);
  // Something may have been typed while the chart was loading.
  render({ ...filters.fromAddress(), ...(control("search").value && { search: control("search").value }) });

  control("search").addEventListener("input", () => {
    clearTimeout(typing);
    if (run.ranked.length > 5000) typing = setTimeout(searchNow, 250);
    else searchNow();
  });
  control("search").addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    searchNow();
    if (found && excluded.length) showExcluded();
    details.raise();
    control("count").scrollIntoView({ block: "nearest" });
  });
  document.addEventListener("click", (event) => activate(event.target));
  document.addEventListener("keydown", (event) => event.key === "Enter" && event.target.matches("tr") && activate(event.target));
  addEventListener("hashchange", () => render(filters.fromAddress()));
  // A page that the browser kept for Back comes with its state, and perhaps with its controls reset.
  addEventListener("pageshow", () => setTimeout(() => filters.show(state)));
  // The second frame starts once the first, which draws the chart, is on the screen.
  requestAnimationFrame(() => requestAnimationFrame(() => (document.body.dataset.ready = "true")));
})();
