// The bytes alive over time, for whichever storages the filters leave.
"use strict";

// Returns the positions `x` at which the bytes alive become `y`. Bytes that storages share count once.
function liveCurve(storages) {
  const inMemory = storages.filter((storage) => storage.device !== "meta" && storage.left < storage.right);
  const cover = coverage(inMemory.filter((storage) => storage.address > 0));
  const births = inMemory.map((storage) => [storage.left, 1, storage]);
  const deaths = inMemory.filter((storage) => storage.died !== null).map((storage) => [storage.right, -1, storage]);
  const [x, y] = [[0], [0]];
  let [placed, unplaced] = [0, 0];
  for (const [position, count, storage] of [...births, ...deaths].sort((a, b) => a[0] - b[0])) {
    if (storage.address > 0) placed = cover(storage, count);
    else unplaced += count * storage.nbytes;
    if (x.at(-1) !== position) x.push(position);
    y[x.length - 1] = placed + unplaced;
  }
  return { x: [...x, run.end], y: [...y, y.at(-1)] };
}

// Returns a function that adds one of the storages (1) or takes it away (-1), and gives the bytes covered.
// It is a segment tree over the addresses at which a storage starts or ends.
function coverage(storages) {
  const edges = Float64Array.from(new Set(storages.flatMap((s) => [s.address, s.address + s.nbytes]))).sort();
  const [counts, covered] = [new Int32Array(4 * edges.length), new Float64Array(4 * edges.length)];
  function add(node, low, high, start, end, count) {
    if (end <= edges[low] || edges[high] <= start) return;
    if (start <= edges[low] && edges[high] <= end) {
      counts[node] += count;
    } else {
      add(2 * node, low, (low + high) >> 1, start, end, count);
      add(2 * node + 1, (low + high) >> 1, high, start, end, count);
    }
    covered[node] = counts[node] ? edges[high] - edges[low] : high - low > 1 ? covered[2 * node] + covered[2 * node + 1] : 0;
  }
  return (storage, count) => {
    add(1, 0, edges.length - 1, storage.address, storage.address + storage.nbytes, count);
    return covered[1];
  };
}
