// From what a user types or pastes to storages. Whatever the page prints of a storage has to find it.
"use strict";

// Returns `ways`, the closest kind of match first, each with its `name` and `storages`; and the `hazards` that mention
// the text but have no storage.
const search = (() => {
  const UNITS = ["b", "kib", "mib", "gib", "tib", "pib"];

  function plain(text) {
    return text.toLowerCase().replaceAll("`", "").replaceAll('"', "'").replace(/\s+/g, " ").trim();
  }

  // Most texts recur, as a line does in each layer.
  function remembering(test) {
    const answers = new Map();
    return (key) => answers.get(key) ?? answers.set(key, Boolean(key && test(key))).get(key);
  }

  // `…` is what a label leaves out, and `[*]` any index, as in the names that `summary` prints.
  function pattern(query, before = "", after = "") {
    const source = query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/…+/g, ".*").replaceAll("\\[\\*\\]", "\\[[^\\]]*\\]");
    const expression = new RegExp(before + source + after);
    return remembering((text) => expression.test(plain(text)));
  }

  // `(64, 1024)`, `[64,1024]`, `torch.Size([64, 1024])`, `64x1024` and `float32[64, 1024]`.
  function byShape(query) {
    const squeezed = query.replace(/^viewed as |\s|torch\./g, "").replace(/^size\((.*)\)$/, "$1");
    const match = /^([a-z]\w*)?\[([\d,]*)\]$|^()\(([\d,]*)\)$|^()(\d+(?:[,x×]\d+)+)$/.exec(squeezed);
    if (!match) return null;
    const [dtype, sizes] = [match[1] ?? "", match[2] ?? match[4] ?? match[6]];
    const ending = `${dtype}[${sizes.split(/\D/).filter(Boolean).join(", ")}]`;
    const fits = (shape) => shape.endsWith(ending) && (!dtype || shape.replace("viewed as ", "") === ending);
    return (s) => fits(s.shape) || s.views.some((view) => fits(view.shape));
  }

  // To the digits that are given.
  function bySize(query) {
    const match = /^(\d+(?:\.(\d+))?) ?([kmgtp]ib|b)$/.exec(query);
    if (!match) return null;
    const [unit, slack] = [1024 ** UNITS.indexOf(match[3]), 0.500001 / 10 ** (match[2]?.length ?? 0)];
    return (s) => Math.abs(s.nbytes / unit - Number(match[1])) <= slack;
  }

  // A line that made, viewed, wrote, read or freed it, or where its holder was found.
  function bySite(fits) {
    const sites = new Set(run.sites.filter(fits));
    return sites.size === 0 ? () => false : (s) => sites.has(s.bornAt) || sites.has(s.diedAt) || s.ops.some((op) => sites.has(op.site))
      || s.views.some((view) => sites.has(view.madeAt)) || s.reasons.some((reason) => sites.has(reason.site));
  }

  function byGraph(fits) {
    const captures = [...run.captures.values()].filter(fits);
    return (s) => captures.some((capture) => capture.storages.has(s));
  }

  // `model.py:4` is not a way to ask for line 41. The line's text may follow.
  function lineOf(query) {
    const match = /^(\S+\.\w+|\S*<.*>):(\d+)(?: |$)/.exec(query);
    if (!match) return null;
    const ending = `/${match[1].replaceAll("\\", "/").replace(/^\.?\//, "")}:${match[2]}`;
    return {
      isSite: (site) => Boolean(site) && plain(`/${site.file}:${site.name.split(":").at(-1)}`).replaceAll("\\", "/").endsWith(ending),
      isIn: (hazard) => plain(hazard.message).split(" ").some((word) => `/${word}`.endsWith(ending)),
    };
  }

  function phrases(s) {
    const own = [describe.title, describe.place, describe.birth, describe.death].map((phrase) => phrase(s));
    return [...own, ...s.views.map(describe.view), ...s.ops.map((op) => describe.use(op, s))];
  }

  function waysFor(query, has, line) {
    const is = pattern(query, "^", "$");
    const named = (fits) => (s) => s.names.some(fits) || s.reasons.some((reason) => fits(reason.path));
    const id = /^(?:storage |blob )?(\d+)(?:[:,] |$)/.exec(query);
    const [pool, step] = [/^pool (\d+)$/.exec(query), /^step (\d+)$/.exec(query)].map((match) => match && Number(match[1]));
    const address = /^0x[\da-f]+$/.test(query) ? Number(query) : null;
    // What a method knew as `self.cache` is `runner.cache` to its caller, and the other way round.
    const [, root, rest] = /^(\w+)(\..+)$/.exec(query) ?? [];
    const isAlias = rest ? pattern(rest, root === "self" ? "" : "^self", "$") : () => false;
    const [shape, onLine] = [byShape(query), line && bySite(line.isSite)];
    return Object.entries({
      "id": id && !shape && ((s) => s.id === Number(id[1])),
      "name": named(is),
      "graph": byGraph((capture) => is(capture.name)),
      "line": line && ((s) => onLine(s) || s.hazards.some(line.isIn)),
      "graph's line": line && byGraph((capture) => line.isSite(capture.site)),
      "shape": shape,
      "size": bySize(query),
      "pool": pool !== null && ((s) => s.pool === pool),
      "step": step !== null && ((s) => s.born === step || s.died === step || s.ops.some((op) => op.step === step)),
      "address": address !== null && ((s) => s.address === address || (s.address < address && address < s.address + s.nbytes)),
      "kind": (s) => s.layer === query || s.origin === query || s.hazards.some((hazard) => hazard.kind === query),
      "device": (s) => is(s.device),
      "part of a name": named((name) => has(name) || isAlias(name)),
      ...(!line && {
        "part of a graph's name": byGraph((capture) => has(capture.name) || capture.inputs.some(is)),
        "op": (s) => s.ops.some((op) => has(op.name)),
        "source text": bySite((site) => has(site.text) || has(site.file) || has(site.name) || is(site.func)),
        "message": (s) => s.hazards.some((hazard) => has(hazard.message)) || has(s.pin && `${s.pin}.`) || has(s.owner),
        "graph's text": byGraph((capture) => has(capture.site?.text) || capture.plan.some(is)),
      }),
    });
  }

  return (text) => {
    const query = plain(text);
    const [has, line] = [pattern(query), lineOf(query)];
    const ways = [];
    const seen = new Set();
    for (const [name, test] of waysFor(query, has, line)) {
      const storages = test ? run.ranked.filter(test) : [];
      // A looser way is worth offering only if it finds something new.
      if (storages.some((storage) => !seen.has(storage))) ways.push({ name, storages });
      for (const storage of storages) seen.add(storage);
    }
    if (!ways.length && !line) {
      const storages = run.ranked.filter((s) => phrases(s).some((phrase) => phrase.toLowerCase().includes(query)));
      if (storages.length) ways.push({ name: "details", storages });
    }
    return { ways, hazards: run.hazards.filter((hazard) => !hazard.storage && (line ? line.isIn(hazard) : has(hazard.message))) };
  };
})();
