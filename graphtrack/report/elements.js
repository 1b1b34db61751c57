// Figures and names as text, and text as elements.
"use strict";

function formatBytes(nbytes, digits = 1) {
  let unit = 0;
  for (; Math.abs(nbytes) >= 1024 && unit < 5; unit++) nbytes /= 1024;
  // A tie goes to the even digit, as it does in the text that Python wrote.
  const scaled = nbytes * 10 ** digits;
  if (scaled % 2 === 0.5) nbytes = Math.floor(scaled) / 10 ** digits;
  return `${nbytes.toFixed(unit ? digits : 0)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][unit]}`;
}

function plural(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function shorten(text, length) {
  const half = (length - 1) >> 1;
  return text.length <= length ? text : `${text.slice(0, half)}…${text.slice(-half)}`;
}

// Strings become text nodes. Nothing on this page is built from markup, so a dump's names cannot become any.
function element(tag, attributes, ...children) {
  const isSvg = ["svg", "g", "rect", "text", "path", "title"].includes(tag);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

// A long path or call breaks between its steps, and not inside a word.
function code(text) {
  return element("code", {}, text.split(/(?<=[.(/=])(?=[A-Za-z_])|(?<=\S)(?=\[\D)/).map((step, i) => [i > 0 && element("wbr", {}), step]));
}

// Messages mark names with backticks.
function withCode(sentence) {
  const parts = sentence.split("`");
  return parts.length % 2 ? parts.map((part, i) => (i % 2 ? code(part) : part)) : [sentence];
}

// What a pool reserves is no layer of storages, and has the colour of its segments.
function swatch(layer) {
  const [fill, outline] = run.layers[layer] ?? ["#f1ecdc", "#cfc6a5"];
  return element("span", { class: "swatch", style: `background: ${fill}; border-color: ${outline}` });
}

function quoteSite(site) {
  if (!site) return [element("span", { class: "faint" }, "an unknown line")];
  return [element("b", { title: `${site.file}, in ${site.func}` }, site.name), " ", code(site.text)];
}
