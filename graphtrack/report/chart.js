// Fills the plots that chart.py made, and answers their callbacks.
"use strict";

const chart = (() => {
  const NEAR_PIXELS = 4;
  const { Uint32NDArray } = Bokeh.require("core/util/ndarray");
  const tooltip = document.getElementById("tooltip");
  let model, onSelect;
  let drawn = new Set();
  let selected = null;
  let scene = null;
  let layers = {};
  let painted = null;

  async function start(select) {
    onSelect = select;
    await Bokeh.embed.embed_item(run.plots, "chart");
    const bokehDocument = Bokeh.documents.at(-1);
    const models = new Map();
    model = (name) => models.get(name) ?? models.set(name, bokehDocument.get_model_by_name(name)).get(name);
    const area = document.getElementById("chart");
    for (const plot of [model("curve"), model("storages")]) {
      // A finger that drags has to scroll the page.
      if (matchMedia("(pointer: coarse)").matches) {
        plot.toolbar.tools.find((tool) => tool.active && tool.type === "BoxZoomTool").active = false;
        plot.toolbar.active_changed.emit(); // Bokeh 3.10 does not by itself, and would go on taking every touch
      }
      if (area.clientWidth < 500) {
        plot.left[0].axis_label = "";
        plot.min_border_left = 64;
      }
    }
    area.addEventListener("pointerleave", () => (tooltip.hidden = true));
    area.addEventListener("pointermove", (event) => {
      tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 14, document.documentElement.clientWidth - Math.max(tooltip.offsetWidth, 460)))}px`;
      tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - 110)}px`;
    }, true);
  }

  function fill(name, items, columns) {
    const entries = Object.entries(columns).map(([column, read]) => [column, items.map(read)]);
    model(`${name} source`).data = Object.fromEntries(entries);
  }

  function fillBoxes(name, storages) {
    fill(name, storages, { left: (s) => s.left, right: (s) => s.right, bottom: (s) => s.bottom, top: (s) => s.bottom + s.nbytes });
  }

  function fillLabels(name, labels) {
    fill(name, labels, { x: (l) => l.x, y: (l) => l.y, text: (l) => l.text, align: (l) => l.align });
  }

  // Gives each span a `bottom`. Addresses lie terabytes apart, so the gaps between them are closed.
  function pack(spans) {
    let height = 0;
    let end = 0;
    for (const span of spans.sort((a, b) => a.address - b.address)) {
      if (span.address > end || span.address === 0) end = span.address;
      span.bottom = height - (end - span.address);
      height = Math.max(height, span.bottom + span.nbytes);
      end = Math.max(end, span.address + span.nbytes);
    }
    return height;
  }

  // The address at a height of the chart, and the reverse. `spans` are packed, so they are in order.
  function addressAt(height, spans) {
    const span = spans.findLast((each) => each.bottom <= height);
    return span ? span.address + height - span.bottom : 0;
  }

  function heightAt(address, spans) {
    return spans.reduce((most, s) => (s.address <= address ? Math.max(most, s.bottom + Math.min(address - s.address, s.nbytes)) : most), 0);
  }

  // `next` has storages, pool segments, and the positions `left` and `right` to show. Returns the peak between those.
  function draw(next, keepsZoom) {
    const [steps, heights] = [model("steps"), model("storages").y_range];
    const isZoomed = (range) => keepsZoom && (range.start !== range.reset_start || range.end !== range.reset_end);
    const zoomedSteps = isZoomed(steps) && { start: steps.start, end: steps.end };
    // Boxes move when their neighbours come and go, so a zoom is kept by address.
    const zoomedAddresses = isZoomed(heights) && [heights.start, heights.end].map((height) => addressAt(height, scene.spans));

    const storages = next.storages.filter((storage) => storage.nbytes > 0);
    const [spans, curve] = [[...storages, ...next.segments], liveCurve(storages)];
    const { x, y } = curve;
    let peak = 0;
    for (let i = 0; i < x.length && x[i] < next.right; i++) if (x[i] <= next.left || y[i] > y[peak]) peak = i;
    scene = { ...next, spans, curve, height: pack(spans), peak: { x: Math.max(x[peak], next.left), y: y[peak] } };
    drawn = new Set(storages);
    painted = null;
    fill("segments", next.segments, { bottom: (s) => s.bottom, top: (s) => s.bottom + s.nbytes });
    const captures = [...run.captures.values()].filter((capture) => capture.left < capture.right);
    fill("captures", captures, { left: (c) => c.left, right: (c) => c.right, colour: (c) => (c.warmup ? "#f3f4f6" : "#e9f0f9") });
    fill("peak", [scene.peak], { x: (p) => p.x, y: (p) => p.y });
    fit();
    if (zoomedSteps) steps.setv(zoomedSteps);
    const [start, end] = zoomedAddresses ? zoomedAddresses.map((address) => heightAt(address, spans)) : [];
    if (start < end) heights.setv({ start, end });
    return scene.peak;
  }

  function highlight(matches) {
    layers = Object.fromEntries(Object.keys(run.layers).map((layer) => [layer, []]));
    for (const storage of drawn) layers[matches(storage) ? storage.layer : "dimmed"].push(storage);
    painted = null;
    repaint();
  }

  function viewport() {
    const { x_range: x, y_range: y, inner_width: width, inner_height: height } = model("storages");
    const [across, up] = [x.end - x.start, y.end - y.start];
    return { left: x.start, bottom: y.start, across, up, width, height, xScale: width / across, yScale: height / up };
  }

  function repaint() {
    const view = viewport();
    if (painted === JSON.stringify(view) || !(view.width > 0)) return;
    painted = JSON.stringify(view);
    const image = new Uint32NDArray(view.width * view.height, [view.height, view.width]);
    for (const [layer, storages] of Object.entries(layers)) {
      const standsOut = layer === "pinned" || layer === "hazard";
      fillBoxes(layer, standsOut ? storages : paintThin(storages, run.layers[layer][1], image, view));
    }
    model("thin source").data = { image: [image], x: [view.left], y: [view.bottom], dw: [view.across], dh: [view.up] };
    model("curve source").data = stairs(scene.curve, view);
    labelCurve(view);
    labelTrouble(view);
    ringTiny(view);
  }

  function repaintSoon() {
    if (scene) requestAnimationFrame(repaint);
  }

  function select(storage) {
    selected = storage;
    fillBoxes("selected", drawn.has(storage) ? [storage] : []);
    if (painted) ringTiny(viewport());
  }

  function frame(range, start, end) {
    range.setv({ start, end, reset_start: start, reset_end: end });
  }

  function fit() {
    const height = Math.max(scene.height, 1);
    frame(model("storages").y_range, -0.025 * height, 1.02 * height);
    frame(model("curve").y_range, 0, 1.6 * Math.max(scene.peak.y, 1));
    frame(model("steps"), scene.left, scene.right);
  }

  function zoomTo(storage) {
    if (!drawn.has(storage)) return;
    const margin = Math.max(1, (storage.right - storage.left) / 5);
    const [start, end] = [Math.max(0, storage.bottom - storage.nbytes / 2), storage.bottom + 1.5 * storage.nbytes];
    model("storages").y_range.setv({ start, end: Math.min(end, 1.02 * scene.height) });
    model("steps").setv({ start: Math.max(0, storage.left - margin), end: Math.min(run.end, storage.right + margin) });
  }

  // Zooms out if the zoom leaves the storage off the chart.
  function bringIntoView(storage) {
    if (drawn.has(storage) && !isInView(storage, viewport())) fit();
  }

  function isInView(storage, { left, bottom, across, up }) {
    return storage.left < left + across && storage.right > left && storage.bottom < bottom + up && storage.bottom + storage.nbytes > bottom;
  }

  // Labels follow the zoom: each stays in view, and is left out where it has no room.
  function labelCurve(view) {
    const top = model("curve").y_range.end;
    const labels = [];
    for (const capture of run.captures.values()) {
      const x = Math.max(capture.left, view.left);
      const room = Math.floor(((Math.min(capture.right, view.left + view.across) - x) * view.xScale) / 7.5);
      if (room >= 7) labels.push({ x, y: top, text: shorten(capture.name, room), align: "left" });
    }
    const align = scene.peak.x > view.left + view.across / 2 ? "right" : "left";
    labels.push({ x: scene.peak.x, y: 0.8 * top, text: `peak ${formatBytes(scene.peak.y)}`, align });
    fillLabels("curve labels", labels);
  }

  function labelTrouble(view) {
    const { left, bottom, across, up } = view;
    const gap = up / 16;
    const labels = [];
    for (const storage of [...layers.hazard.slice(0, 20), ...layers.pinned.slice(0, 20)]) {
      const [low, high] = [Math.max(storage.bottom, bottom), Math.min(storage.bottom + storage.nbytes, bottom + up)];
      const y = Math.min(Math.max((low + high) / 2, bottom + gap / 2), bottom + up - gap / 2);
      if (!isInView(storage, view) || labels.some((label) => Math.abs(label.y - y) < gap)) continue;
      const right = Math.min(storage.right, left + across);
      const fitsLeft = right - left > across / 2;
      const room = ((fitsLeft ? right - left : left + across - right) * view.xScale) / 6.5;
      const name = shorten(storage.names[0] ?? storage.reasons[0]?.path ?? `storage ${storage.id}`, Math.max(16, Math.min(room - 22, 40)));
      const what = storage.hazards.length ? `${storage.hazards[0].kind}: ${name}` : `pinned by ${name}`;
      // Beside a thin box, so as not to hide it.
      const shift = high - low > gap ? 0 : (y > bottom + up / 2 ? -0.85 : 0.85) * gap;
      const x = right + ((fitsLeft ? -1 : 1) * across) / 100;
      labels.push({ x, y: y + shift, text: `${what}, ${formatBytes(storage.nbytes)}`, align: fitsLeft ? "right" : "left" });
    }
    fillLabels("storage labels", labels);
  }

  function isThin(storage, view) {
    return Math.min((storage.right - storage.left) * view.xScale, storage.nbytes * view.yScale) < NEAR_PIXELS;
  }

  // A hazard is as likely in 4 bytes as in 4 GiB.
  function ringTiny(view) {
    const tiny = [...layers.hazard.slice(0, 200), ...layers.pinned.slice(0, 20), selected].filter((s) => drawn.has(s) && isThin(s, view));
    const x = (s) => (Math.max(s.left, view.left) + Math.min(s.right, view.left + view.across)) / 2;
    const colour = (s) => (["hazard", "pinned"].includes(s.layer) ? run.layers[s.layer][0] : "#111111");
    fill("rings", tiny.filter((s) => isInView(s, view)), { x, y: (s) => s.bottom + s.nbytes / 2, colour });
  }

  // Not Bokeh's hit test, which has no tolerance: most storages are thinner than a pixel.
  function nearest({ x, y }) {
    const view = viewport();
    const { xScale, yScale } = view;
    let best = null;
    let least = NEAR_PIXELS;
    for (const s of drawn) {
      const gap = Math.max((s.left - x) * xScale, (x - s.right) * xScale, (s.bottom - y) * yScale, (y - s.bottom - s.nbytes) * yScale, 0);
      // A thin storage wins over the thick neighbour that the pointer is really in.
      const distance = gap + (isThin(s, view) ? 0 : NEAR_PIXELS / 2);
      if (distance < least || (distance === least && s.nbytes < best?.nbytes)) [best, least] = [s, distance];
    }
    return best;
  }

  function hover(event) {
    const storage = nearest(event);
    tooltip.hidden = !storage;
    if (!storage) return;
    const life = storage.died === null ? `alive since step ${storage.born}` : `steps ${storage.born} to ${storage.died}`;
    tooltip.replaceChildren(
      element("b", {}, `storage ${storage.id}: ${formatBytes(storage.nbytes)}, ${storage.origin}`),
      element("div", {}, storage.names.length > 0 && `${storage.reasons.length ? "held by" : "known as"} ${storage.names[0]}`),
      element("div", {}, `${storage.shape || "no view seen"}, ${life}`),
      element("div", { class: "source" }, storage.bornAt && quoteSite(storage.bornAt)),
    );
  }

  function tap(event) {
    const storage = nearest(event);
    if (storage) onSelect(storage);
  }

  function stepAt(position) {
    return String(run.ops[position - 1]?.step ?? "");
  }

  // A deep zoom needs more digits to tell one tick from the next.
  function bytesAt(tick, ticks) {
    const spacing = ticks.length > 1 ? ticks[1] - ticks[0] : tick;
    const digits = Math.min(Math.max(Math.ceil(Math.log10(tick / spacing)), 2), 10);
    return tick <= 0 ? (tick ? "" : "0") : formatBytes(tick, digits).replace(/(\.\d*?)0+ /, "$1 ").replace(". ", " ");
  }

  return { start, draw, highlight, select, fit, zoomTo, bringIntoView, repaintSoon, hover, tap, stepAt, bytesAt };
})();
