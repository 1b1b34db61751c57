// The panel: one storage with its lines, holders, views and ops; or one pool; or one graph.
"use strict";

const details = (() => {
  const ORIGINS = {
    input: "an input of a graph",
    external: "made before the recording saw it, like a weight or a cache",
    intermediate: "made by an op",
    output: "an output of a graph",
    blob: "memory that PyTorch did not allocate",
  };
  const DRAWN_HOLDERS = 3;
  const panel = document.getElementById("details");

  function source(label, site) {
    return element("div", { class: "source" }, element("span", { class: "label" }, label), site && quoteSite(site));
  }

  function section(title, items, render) {
    if (!items.length) return [];
    const list = element("div", {});
    const more = element("button", {});
    const show = (count) => {
      list.append(...items.slice(list.children.length, list.children.length + count).map(render));
      more.textContent = `${(items.length - list.children.length).toLocaleString("en")} more`;
      more.hidden = list.children.length === items.length;
    };
    more.addEventListener("click", () => show(100));
    show(5);
    return [element("h4", {}, title), list, more];
  }

  function box(x, y, width, [fill, stroke], text, caption) {
    const room = Math.floor(width / 6.9);
    return element("g", {},
      element("title", {}, `${text}\n${caption}`),
      element("rect", { x: x - width / 2, y, width, height: 36, rx: 5, fill, stroke }),
      element("text", { x, y: y + 15 }, shorten(text, room)),
      element("text", { x, y: y + 29, class: "faint" }, shorten(caption, room + 3)),
    );
  }

  function arrow(x0, y0, x1, y1) {
    const middle = (y0 + y1) / 2;
    return element("path", { d: `M${x0} ${y0}C${x0} ${middle} ${x1} ${middle - 4} ${x1} ${y1 - 5}v5m-3.5 -5l3.5 5l3.5 -5` });
  }

  // Three rows: holders, the views that they hold, the storage.
  function holderGraph(storage) {
    const WIDTH = 392;
    const plain = ["#ffffff", "#8b94a0"];
    const reasons = storage.reasons.slice(0, DRAWN_HOLDERS).sort((a, b) => a.view.id - b.view.id);
    const views = [...new Set(reasons.map((reason) => reason.view))];
    const centre = (index, count) => (WIDTH * (index + 0.5)) / count;
    const width = (count) => Math.min(WIDTH / count - 6, 320);
    const holders = reasons.flatMap((reason, i) => {
      const x = centre(i, reasons.length);
      const caption = reason.site ? `in ${reason.site.func}, ${reason.site.name}` : "holder";
      return [box(x, 1, width(reasons.length), plain, reason.path, caption), arrow(x, 37, centre(views.indexOf(reason.view), views.length), 59)];
    });
    const held = views.flatMap((view, i) => {
      const x = centre(i, views.length);
      const caption = `view${view.storage === storage ? "" : ` of blob ${view.storage.id}`}${view.madeAt ? `, ${view.madeAt.name}` : ""}`;
      return [box(x, 59, width(views.length), plain, view.shape, caption), arrow(x, 95, WIDTH / 2 + (x - WIDTH / 2) / 3, 117)];
    });
    const [fill, outline] = run.layers[storage.layer];
    const target = box(WIDTH / 2, 117, 200, [`${fill}55`, outline], formatBytes(storage.nbytes), `storage ${storage.id}`);
    return element("svg", { viewBox: `0 0 ${WIDTH} 155`, role: "img", "aria-label": "Who holds this storage" }, holders, held, target);
  }

  function holding(storage) {
    if (storage.died !== null) return [];
    const title = element("h4", {}, "Why it is alive");
    if (!storage.reasons.length) return [title, element("p", {}, run.words.noHolder)];
    // The drawing has room for a few short names.
    const complete = storage.reasons.length === 1 && storage.reasons[0].path === storage.names[0];
    const line = (reason) => element("div", {}, code(reason.path), element("span", { class: "faint" }, ` holds ${reason.view.shape}`));
    return [title, holderGraph(storage), ...section(plural(storage.reasons.length, "holder"), complete ? [] : storage.reasons, line)];
  }

  function sharers(storage) {
    const overlap = (a0, a1, b0, b1) => Math.max(a0, b0) < Math.min(a1, b1);
    return [...run.storages.values()].filter((other) =>
      other !== storage && other.device === storage.device && other.address > 0 && storage.address > 0
      && overlap(other.address, other.address + other.nbytes, storage.address, storage.address + storage.nbytes)
      && overlap(other.left, other.right, storage.left, storage.right));
  }

  function storageLink(storage) {
    const name = storage.names[0] ?? storage.bornAt?.name;
    return element("button", { class: "link", "data-storage": storage.id }, `storage ${storage.id}, ${formatBytes(storage.nbytes)}`, name && [" ", code(name)]);
  }

  function graphLink(capture) {
    return element("button", { class: "link", "data-capture": capture.id }, code(capture.name));
  }

  function poolLink(id) {
    return run.pools.has(id) && element("button", { class: "link", "data-pool": id }, `pool ${id}`);
  }

  function hazardNotes(hazards) {
    return section(plural(hazards.length, "hazard"), hazards, ({ message }) => element("p", { class: "note hazard" }, withCode(message.split("\n")[0])));
  }

  function fill(title, ...content) {
    const close = element("button", { class: "close", "data-close": "" }, "Close");
    panel.replaceChildren(element("div", {}, element("h2", {}, close, title), content));
    panel.scrollTop = 0;
  }

  function showStorage(storage) {
    const zoom = storage.nbytes > 0 && element("button", { "data-zoom": storage.id }, "Zoom to it");
    const graphs = new Set(storage.ops.map((op) => run.captures.get(op.capture)).filter(Boolean));
    const [name, ...otherNames] = storage.names;
    const heldAs = (path) => storage.reasons.find((reason) => reason.path === path)?.view.shape;
    const isPart = heldAs(name) && heldAs(name) !== storage.shape && !storage.shape.startsWith("viewed");
    // Each graph has its own record of the same view.
    const views = [...new Map(storage.views.map((view) => [describe.view(view) + view.madeAt?.name, view])).values()];
    fill([zoom, swatch(storage.layer), describe.title(storage)],
      element("p", {}, name && [code(name), " "], element("span", { class: "faint" }, isPart && "is a view of ", storage.shape)),
      element("p", { class: "faint" }, `${storage.origin}: ${ORIGINS[storage.origin]}`, element("br", {}), describe.place(storage)),
      hazardNotes(storage.hazards),
      storage.pin && element("p", { class: "note pinned" }, withCode(`${storage.pin}.`)),
      storage.owner && element("p", {}, `Its bytes belong to ${storage.owner}.`),
      holding(storage),
      section("Also known as", otherNames.filter((other) => !heldAs(other)), (other) => element("div", {}, code(other))),
      element("h4", {}, "Life"),
      source(describe.birth(storage), storage.bornAt),
      source(describe.death(storage), storage.diedAt),
      section("Shares bytes with", sharers(storage), storageLink),
      section(plural(views.length, "view"), views, (view) => source(describe.view(view), view.madeAt)),
      section(plural(storage.ops.length, "op"), storage.ops, (op) => source(describe.use(op, storage), op.site)),
      section("Used by", [...graphs], graphLink),
      section("Lies in", run.pools.has(storage.pool) ? [storage.pool] : [], poolLink),
    );
  }

  function showPool(pool) {
    fill(`Pool ${pool.id} on ${pool.device}`,
      element("p", {}, describe.pool(pool)),
      section("Why it reserves more", pool.waste, (sentence) => element("p", {}, sentence)),
      section("Used by", [...run.captures.values()].filter((capture) => capture.pool === pool.id), graphLink),
      section("At its peak", pool.atPeak.map((id) => run.storages.get(id)), storageLink),
    );
  }

  function showGraph(capture) {
    const line = (text) => element("div", {}, code(text));
    const named = [...capture.storages].filter((storage) => storage.names.length).sort((a, b) => b.nbytes - a.nbytes);
    fill(code(capture.name),
      element("p", {}, `${plural(capture.opCount, "op")}, ${plural(capture.replays, "replay")}`),
      hazardNotes(run.hazards.filter((hazard) => hazard.capture === capture.id)),
      source("recorded at", capture.site),
      section("Given", capture.inputs, line),
      section("Plan", capture.plan, line),
      section("Named storages", named, storageLink),
      section("Allocates in", run.pools.has(capture.pool) ? [capture.pool] : [], poolLink),
    );
  }

  // `hazards` are those that a search found and that have no storage.
  function showNothing(reason, hazards = []) {
    fill("No storage", element("p", {}, reason), hazardNotes(hazards));
  }

  // The answer to a click, where the panel is out of sight or already showed what was asked for.
  function raise() {
    panel.classList.add("raised");
    panel.animate({ borderColor: ["#2f5a8a", "#d5dae1"] }, 900);
  }

  function lower() {
    panel.classList.remove("raised");
  }

  return { showStorage, showPool, showGraph, showNothing, raise, lower };
})();
