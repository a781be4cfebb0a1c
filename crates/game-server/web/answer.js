// An answer as it arrives, and the evidence for the chunk that the reader points at.

import * as source from "./document.js";
import { byId, make } from "./dom.js";

/** @import { Chunk, Frame } from "./api.js" */
/** @import { Range } from "./diff.js" */

/** A chunk that is not flagged, and scores under this, is unsure. */
const SURE = 0.8;

const evidence = byId("evidence", HTMLElement);

/**
 * @param {Chunk} chunk
 * @returns {[style: string, words: string]}
 */
function band({ flagged, score }) {
  if (flagged) return ["flagged", "Flagged"];
  return score < SURE ? ["middle", "Unsure"] : ["high", "Likely supported"];
}

/**
 * @param {string} title
 * @param {[figure: string, ...content: (Node | string)[]][]} items
 * @returns {HTMLElement[]}
 */
function list(title, items) {
  const rows = items.map(([figure, ...content]) => make("li", make("span", figure), make("span", ...content)));
  return items.length ? [make("h3", title), make("ol", ...rows)] : [];
}

export function clearEvidence() {
  evidence.replaceChildren();
  source.highlight([]);
}

export class Answer {
  /** @type {Chunk[]} */
  chunks = [];
  /** @type {string[]} */
  warnings = [];
  /** @type {number | undefined} */
  score;
  /** @type {string | null} */
  finishReason = null;
  #region;
  #document;
  #offset;

  /**
   * @param {HTMLElement} region
   * @param {string} text The document, as it was sent.
   * @param {number} offset Where it starts in the prompt, in code points.
   */
  constructor(region, text, offset) {
    this.#region = region;
    this.#document = text;
    this.#offset = offset;
  }

  /** @returns {string} */
  get text() {
    return this.#region.textContent;
  }

  /** @param {AsyncIterable<Frame>} frames */
  async read(frames) {
    for await (const { choices: [choice] = [], game } of frames) {
      if (!game && choice?.delta.content) this.#region.append(make("span", choice.delta.content));
      game?.chunks.forEach((chunk) => this.#add(chunk));
      this.warnings.push(...(game?.warnings ?? []));
      this.score = game?.answers?.[0].score;
      this.finishReason = choice?.finish_reason ?? null;
    }
  }

  /**
   * Wraps ranges of the text, which may run across chunks.
   * @param {Range[]} ranges
   * @param {"ins" | "del"} tag
   */
  mark(ranges, tag) {
    let offset = 0;
    for (const span of this.#region.children) {
      const text = span.textContent;
      let done = 0;
      span.replaceChildren();
      for (const [start, end] of ranges.filter(([start, end]) => end > offset && start < offset + text.length)) {
        const from = Math.max(start - offset, 0);
        span.append(text.slice(done, from), make(tag, text.slice(from, end - offset)));
        done = end - offset;
      }
      span.append(text.slice(done));
      offset += text.length;
    }
  }

  /** @param {Chunk} chunk */
  #add(chunk) {
    const regenerated = chunk.attempts > 1;
    this.chunks.push(chunk);
    // An end token alone has nothing to show.
    if (!chunk.text && !regenerated) return;
    const span = make("span", chunk.text);
    span.classList.add("chunk", band(chunk)[0]);
    span.tabIndex = 0;
    span.ariaDescription = `${band(chunk)[1]}, score ${chunk.score.toFixed(2)}`;
    span.onpointerenter = span.onfocus = () => this.#show(chunk, span);
    if (regenerated) {
      span.classList.add("regenerated");
      span.role = "button";
      span.ariaExpanded = "false";
      span.onclick = () => {
        span.ariaExpanded = String(span.ariaExpanded === "false");
        this.#show(chunk, span);
      };
      span.onkeydown = (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        span.click();
      };
    }
    this.#region.append(span);
  }

  /**
   * @param {Chunk} chunk
   * @param {HTMLElement} span
   */
  #show(chunk, span) {
    this.#region.querySelector(".shown")?.classList.remove("shown");
    span.classList.add("shown");
    const sources = (chunk.sources ?? []).map(({ start, end, weight }) => ({
      start: start - this.#offset,
      end: end - this.#offset,
      weight,
    }));
    // Offsets mean nothing in a document that has been edited since.
    source.highlight(source.text() === this.#document ? sources : []);

    const characters = [...this.#document];
    const tries = span.ariaExpanded === "true" ? (chunk.tries ?? []) : [];
    const more = span.ariaExpanded === "false" ? ` It took ${chunk.attempts} attempts: click it, or press Enter, to see them.` : "";
    evidence.replaceChildren(
      make("p", make("strong", `${band(chunk)[1]}, with a score of ${chunk.score.toFixed(2)}.`), more),
      ...list(
        "Attempts, by score",
        tries.map(({ text, raw_score, kept }) => [
          raw_score.toFixed(2),
          make(kept ? "span" : "del", text.trim() || "(the end)"),
          kept ? " — kept" : " — rejected",
        ]),
      ),
      ...list(
        "Sources, by share of attention",
        sources.map(({ start, end, weight }) => [`${Math.round(100 * weight)}%`, characters.slice(start, end).join("")]),
      ),
    );
  }
}
