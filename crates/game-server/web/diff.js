// The words in which two texts differ.

/** @typedef {[start: number, end: number]} Range */

/** Past this many pairs of words, the table is too large, and the rest of both texts counts as different. */
const MAX_PAIRS = 16_000_000;

/**
 * @param {string} text
 * @returns {Intl.SegmentData[]}
 */
function words(text) {
  const segments = new Intl.Segmenter(undefined, { granularity: "word" }).segment(text);
  return [...segments].filter(({ segment }) => segment.trim());
}

/**
 * Neighbouring words join into one range.
 * @param {Intl.SegmentData[]} all
 * @param {Set<number>} shared
 * @returns {Range[]}
 */
function outside(all, shared) {
  /** @type {Range[]} */
  const ranges = [];
  all.forEach(({ index, segment }, at) => {
    if (shared.has(at)) return;
    const start = at > 0 && !shared.has(at - 1) ? ranges.pop()?.[0] : index;
    ranges.push([start ?? index, index + segment.length]);
  });
  return ranges;
}

/**
 * For each text, what lies outside their longest common subsequence.
 * @param {string} first
 * @param {string} second
 * @returns {[Range[], Range[]]}
 */
export function differences(first, second) {
  const [a, b] = [words(first), words(second)];
  const [rows, columns] = [a, b].map(({ length }) => Math.min(length, Math.sqrt(MAX_PAIRS)));
  const longest = Array.from({ length: rows + 1 }, () => new Uint16Array(columns + 1));
  for (let i = rows - 1; i >= 0; i--) {
    for (let j = columns - 1; j >= 0; j--) {
      const same = a[i].segment === b[j].segment;
      longest[i][j] = same ? longest[i + 1][j + 1] + 1 : Math.max(longest[i + 1][j], longest[i][j + 1]);
    }
  }
  const [inA, inB] = [new Set(), new Set()];
  for (let i = 0, j = 0; i < rows && j < columns; ) {
    if (a[i].segment === b[j].segment) {
      inA.add(i++);
      inB.add(j++);
    } else if (longest[i + 1][j] >= longest[i][j + 1]) {
      i++;
    } else {
      j++;
    }
  }
  return [outside(a, inA), outside(b, inB)];
}
