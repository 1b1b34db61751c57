// All that the user has chosen, as one object of strings. The controls, the page's address and the view follow it.
"use strict";

const filters = (() => {
  const WHEN = { peak: "at the peak", end: "at the end" };
  const MENUS = {
    device: run.devices.map((device) => [device.name, device.name]),
    capture: [["", "all"], ...[...run.captures.values()].map((capture) => [capture.id, capture.name])],
    pool: [["", "all"], ...[...run.pools.values()].map((pool) => [pool.id, `pool ${pool.id}`])],
    when: [["", "at any time"], ...Object.entries(WHEN)],
  };
  const LAYER_NAMES = { external: "external (weights, caches)", pinned: "pinned by a view", reserved: "reserved by a pool" };
  // `way` is the kind of match, `hide` the unticked layers, and `storage` the one that was clicked.
  const DEFAULTS = { search: "", way: "", device: run.devices[0]?.name ?? "", capture: "", pool: "", when: "", hide: "", sort: "", storage: "" };
  const control = (id) => document.getElementById(id);
  const present = new Set(run.ranked.map((storage) => storage.layer));
  const layers = [...Object.keys(run.layers).reverse().filter((layer) => present.has(layer)), ...(run.pools.size ? ["reserved"] : [])];

  function build(onChange) {
    for (const [id, choices] of Object.entries(MENUS)) {
      for (const [value, text] of choices) control(id).append(element("option", { value }, text));
      control(id).parentElement.hidden = choices.length < 2;
      control(id).addEventListener("change", () => onChange(id, control(id).value));
    }
    const boxes = layers.map((layer) => element("input", { type: "checkbox", value: layer, autocomplete: "off" }));
    control("legend").append(...boxes.map((box) => element("label", {}, box, swatch(box.value), LAYER_NAMES[box.value] ?? box.value)));
    control("legend").addEventListener("change", () => onChange("hide", boxes.filter((box) => !box.checked).map((box) => box.value).join()));
  }

  function show(state) {
    for (const id of ["search", ...Object.keys(MENUS)]) if (control(id).value !== state[id]) control(id).value = state[id];
    for (const box of control("legend").querySelectorAll("input")) box.checked = !hidden(state).includes(box.value);
    const address = new URLSearchParams(Object.entries(state).filter(([key, value]) => value !== DEFAULTS[key])).toString();
    try {
      if (address !== location.hash.slice(1)) history.replaceState(null, "", `#${address}`);
    } catch (error) {
      // A sandboxed frame, as in a notebook, may not change its address.
      if (error.name !== "SecurityError") throw error;
    }
  }

  // The address may have been typed, or be that of another dump.
  function fromAddress() {
    const given = new URLSearchParams(location.hash.slice(1));
    const state = Object.fromEntries(Object.entries(DEFAULTS).map(([key, value]) => [key, given.get(key) ?? value]));
    for (const [id, choices] of Object.entries(MENUS)) if (!choices.some(([value]) => String(value) === state[id])) state[id] = DEFAULTS[id];
    return { ...state, hide: hidden(state).filter((layer) => layers.includes(layer)).join() };
  }

  function hidden(state) {
    return state.hide.split(",");
  }

  function chosen(value, items) {
    return value === "" ? undefined : items.get(Number(value));
  }

  // The filters that decide what is charted. Each has a `name`, says which storages it `admits`, and can `lift` itself
  // from a state so as to admit one.
  function charting(state) {
    const [capture, pool] = [chosen(state.capture, run.captures), chosen(state.pool, run.pools)];
    const untick = (layer) => ({
      name: `${layer} unticked`,
      admits: (s) => s.layer !== layer,
      lift: (from) => ({ hide: hidden(from).filter((each) => each !== layer).join() }),
    });
    return [
      { name: `device ${state.device}`, admits: (s) => s.device === state.device, lift: (_, s) => ({ device: s.device }) },
      capture && { name: capture.name, admits: (s) => capture.storages.has(s), lift: () => ({ capture: "" }) },
      pool && { name: `pool ${pool.id}`, admits: (s) => s.pool === pool.id, lift: () => ({ pool: "" }) },
      ...hidden(state).filter(Boolean).map(untick),
    ].filter(Boolean);
  }

  // The filter that only dims, since the peak is that of what is charted.
  function timing(state, peak) {
    const admits = { peak: (s) => s.left <= peak && peak < s.right, end: (s) => s.died === null }[state.when];
    return admits ? [{ name: `alive ${WHEN[state.when]}`, admits, lift: () => ({ when: "" }) }] : [];
  }

  // Returns the state with no more filters lifted than it takes to list `storages`, which are of one device.
  function admitting(state, active, storages) {
    const next = { ...state };
    const inTheWay = active.filter((filter) => !storages.every(filter.admits));
    for (const filter of inTheWay) Object.assign(next, filter.lift(next, storages[0]));
    // The peak moves with the other filters.
    return inTheWay.length && next.when === "peak" ? { ...next, when: "" } : next;
  }

  // Returns the state after a choice of device, graph or pool. Earlier choices that it contradicts give way.
  function choosing(state, key, value) {
    const next = { ...state, [key]: value, storage: "" };
    const isEmpty = () => {
      const active = charting({ ...next, hide: "" });
      return !run.ranked.some((s) => active.every((filter) => filter.admits(s)));
    };
    const [capture, pool] = [chosen(next.capture, run.captures), chosen(next.pool, run.pools)];
    if (key === "device" && pool?.device !== value) next.pool = "";
    if (key === "pool" && run.devices.some((device) => device.name === pool?.device)) next.device = pool.device;
    if (key === "capture" && capture && isEmpty()) {
      next.pool = "";
      if (isEmpty()) next.device = [...capture.storages][0]?.device ?? next.device;
    }
    if (key !== "capture" && isEmpty()) next.capture = "";
    return next;
  }

  return { build, show, fromAddress, hidden, chosen, charting, timing, admitting, choosing };
})();
