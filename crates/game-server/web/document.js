// The document's box: its text, files that are dropped on it, and the marks on its sentences.

import { byId, make } from "./dom.js";

/** More than any model's context. */
const MAX_FILE_BYTES = 4 << 20;

const box = byId("document", HTMLTextAreaElement);
const backdrop = byId("backdrop", HTMLElement);
const paper = byId("paper", HTMLElement);

/** @returns {string} */
export function text() {
  return box.value;
}

/** @param {string} value */
export function setText(value) {
  box.value = value;
  paper.scrollTop = 0;
  highlight([]);
}

/**
 * Marks ranges of code points, and scrolls to the first, which is the best.
 * @param {{start: number, end: number}[]} ranges
 */
export function highlight(ranges) {
  const characters = ranges.length ? [...box.value] : [box.value];
  let done = 0;
  backdrop.replaceChildren();
  for (const range of ranges.toSorted((a, b) => a.start - b.start)) {
    const mark = make("mark", characters.slice(range.start, range.end).join(""));
    mark.classList.toggle("best", range === ranges[0]);
    backdrop.append(characters.slice(done, range.start).join(""), mark);
    done = range.end;
  }
  // The newline gives a last, empty line its height.
  backdrop.append(characters.slice(done).join(""), "\n");

  // Only the box scrolls. If the page did, the chunk would move from under the pointer.
  const best = backdrop.querySelector(".best");
  if (!(best instanceof HTMLElement)) return;
  const top = best.offsetTop - paper.scrollTop;
  if (top < 0 || top + best.offsetHeight > paper.clientHeight) paper.scrollTop = best.offsetTop - paper.clientHeight / 4;
}

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
async function read(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} is over ${MAX_FILE_BYTES >> 20} MiB.`);
  // Unlike `file.text()`, a reader honours a UTF-16 byte-order mark.
  const reader = new FileReader();
  await new Promise((resolve) => {
    reader.onloadend = resolve;
    reader.readAsText(file);
  });
  if (typeof reader.result !== "string" || reader.result.includes("\0") || reader.result.includes("\uFFFD")) {
    throw new Error(`${file.name} is not plain text in UTF-8 or UTF-16. Paste its text instead.`);
  }
  return reader.result;
}

/** @param {(error: unknown) => void} report It is given `null` once a file has been read. */
export function listen(report) {
  const picker = byId("file", HTMLInputElement);
  /** @param {File | undefined} file */
  const load = (file) => file && read(file).then(setText).then(() => report(null), report);
  box.addEventListener("input", () => highlight([]));
  byId("open", HTMLButtonElement).addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    load(picker.files?.[0]);
    picker.value = "";
  });
  // Anywhere on the page, or a near miss would leave it for the file.
  for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
    window.addEventListener(type, (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      paper.classList.toggle("dropping", type === "dragover");
      if (type === "drop") load(event.dataTransfer.files[0]);
    });
  }
}
