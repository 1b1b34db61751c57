// The embedded rows as linked objects, and the phrases that the page prints of them.
"use strict";

const run = (() => {
  const data = JSON.parse(document.getElementById("data").textContent);
  const byId = (items) => new Map(items.map((item) => [item.id, item]));
  const sites = data.sites.map(([name, file, func, text]) => ({ name, file, func, text }));
  const storages = byId(
    data.storages.map(([id, device, address, nbytes, origin, born, died, left, right, bornAt, diedAt, pool, owner, verb, shape, names]) => ({
      id, device, address, nbytes, origin, born, died, left, right, pool, owner, verb, shape, names,
      bornAt: sites[bornAt], diedAt: sites[diedAt], layer: origin, bottom: 0, views: [], ops: [], reasons: [], pin: null, hazards: [],
    })),
  );
  const views = byId(
    data.views.map(([id, storage, shape, strides, offset, madeAt]) => ({
      id, storage: storages.get(storage), shape, strides, offset, madeAt: sites[madeAt],
    })),
  );
  const captures = byId(
    data.captures.map(([id, name, warmup, pool, site, replays, inputs, plan]) => ({
      id, name, warmup, pool, site: sites[site], replays, inputs, plan, left: Infinity, right: -Infinity, opCount: 0, storages: new Set(),
    })),
  );
  const ops = data.ops.map(([step, name, site, capture, reads, writes, aliases]) => ({
    step, name, site: sites[site], capture, reads, writes, aliases,
  }));
  const hazards = data.hazards.map(([storage, capture, kind, message, names]) => ({ storage: storages.get(storage), capture, kind, message, names }));

  for (const view of views.values()) view.storage.views.push(view);
  for (const [id, path, site, view] of data.reasons) {
    storages.get(id).reasons.push({ path, site: sites[site], view: views.get(view) });
  }
  for (const [id, sentence, isTiny] of data.pins) Object.assign(storages.get(id), { pin: sentence }, isTiny && { layer: "pinned" });
  for (const hazard of hazards.filter((hazard) => hazard.storage)) {
    hazard.storage.hazards.push(hazard);
    hazard.storage.layer = "hazard";
  }
  ops.forEach((op, index) => {
    const capture = captures.get(op.capture);
    if (capture) Object.assign(capture, { left: Math.min(capture.left, index + 0.5), right: index + 2, opCount: capture.opCount + 1 });
    for (const id of [...op.reads, ...op.writes, ...op.aliases]) {
      const { storage } = views.get(id);
      if (storage.ops.at(-1) !== op) storage.ops.push(op);
      capture?.storages.add(storage);
    }
  });

  const urgency = (storage) => (storage.hazards.length ? 3 : storage.layer === "pinned" ? 2 : storage.pin ? 1 : 0);
  const ranked = [...storages.values()].sort((a, b) => urgency(b) - urgency(a) || b.nbytes - a.nbytes);
  const { devices, end, layers, plots, words } = data;
  return { storages, ranked, views, ops, captures, hazards, sites, pools: byId(data.pools), devices, end, layers, plots, words };
})();

// The details print these, and the search looks through them.
const describe = {
  title: (storage) => `Storage ${storage.id}: ${formatBytes(storage.nbytes)}`,
  place: ({ device, address, pool }) => `${device} at 0x${address.toString(16)}${pool === null ? "" : `, in pool ${pool}`}`,
  birth: (storage) => `${storage.verb} at step ${storage.born}`,
  death: (storage) => (storage.died === null ? "still alive at the end" : `freed at step ${storage.died}`),
  view: ({ shape, strides, offset }) => `${shape}, strides [${strides.join(", ")}]${offset ? `, offset ${offset}` : ""}`,
  use(op, storage) {
    const verbs = [["reads", op.reads], ["writes", op.writes], ["views", op.aliases]].filter(([, ids]) => ids.some((id) => run.views.get(id).storage === storage));
    return `step ${op.step}: ${op.name} ${verbs.map(([verb]) => verb).join(" and ")} it`;
  },
  pool: ({ id, reserved, needed, spare }) =>
    `Pool ${id} reserves ${formatBytes(reserved)} and needed ${formatBytes(needed)} at most${spare ? `: ${formatBytes(spare)} was not needed` : ""}.`,
};
