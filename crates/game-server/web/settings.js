// The controls. A request names only what differs from the server's defaults.

import { byId, make } from "./dom.js";

/** @import { Model } from "./api.js" */

const MAX_TOKENS = 256;

/** @type {Record<string, {help: string, uses: string[]}>} */
const MODES = {
  steer: { help: "Writes every chunk with attention edited.", uses: ["eta", "lambda", "epsilon", "chunk_size"] },
  edit: { help: "Edits attention only to rewrite a low chunk.", uses: ["eta", "lambda", "epsilon", "chunk_size"] },
  resample: { help: "Draws each chunk several times, and keeps the best.", uses: ["chunk_size"] },
  detect: { help: "Scores each chunk, and changes nothing.", uses: ["chunk_size"] },
  off: { help: "Plain decoding, with no scores.", uses: [] },
};
const KEYS = /** @type {const} */ (["eta", "lambda", "epsilon", "chunk_size"]);

const mode = byId("mode", HTMLSelectElement);

/**
 * @param {string} key
 * @returns {number}
 */
function number(key) {
  const { valueAsNumber, labels, min, max, validity } = byId(key, HTMLInputElement);
  if (Number.isNaN(valueAsNumber) || validity.rangeUnderflow || validity.rangeOverflow) {
    throw new Error(`“${labels?.[0].textContent}” must be a number ${max ? `from ${min} to ${max}` : `of ${min} or more`}.`);
  }
  return valueAsNumber;
}

export class Settings {
  #model;
  #checking = false;

  /** @param {Model} model */
  constructor(model) {
    this.#model = model;
    mode.replaceChildren(...(model.game_profile ? Object.keys(MODES) : ["off"]).map((name) => make("option", name)));
    mode.onchange = () => this.#fill();
    byId("reset", HTMLButtonElement).onclick = () => this.#reset();
    this.#reset();
  }

  /** @param {boolean} checking Whether a response is being checked, which takes only a chunk size. */
  set checking(checking) {
    this.#checking = checking;
    for (const key of KEYS) byId(key, HTMLInputElement).disabled = !this.#uses.includes(key);
  }

  /** @returns {boolean} */
  get guarded() {
    return this.#checking || mode.value !== "off";
  }

  /** @returns {number} */
  get maxTokens() {
    return number("max_tokens");
  }

  /** @returns {Record<string, unknown>} */
  get changes() {
    const defaults = this.#checking ? this.#model.game : this.#defaults;
    const changed = KEYS.filter((key) => this.#uses.includes(key) && number(key) !== defaults[key]);
    return {
      ...(!this.#checking && mode.value !== this.#model.game.mode && { mode: mode.value }),
      ...Object.fromEntries(changed.map((key) => [key, number(key)])),
    };
  }

  get #uses() {
    return MODES[this.#checking ? "detect" : mode.value].uses;
  }

  /** Each mode has its own. */
  get #defaults() {
    return this.#model.game_profile?.modes[mode.value] ?? this.#model.game;
  }

  #reset() {
    mode.value = this.#model.game.mode;
    byId("max_tokens", HTMLInputElement).valueAsNumber = Math.min(MAX_TOKENS, this.#model.max_model_len >> 2);
    this.#fill();
  }

  #fill() {
    byId("mode-help", HTMLElement).textContent = MODES[mode.value].help;
    for (const key of KEYS) byId(key, HTMLInputElement).valueAsNumber = this.#defaults[key];
    this.checking = this.#checking;
  }
}
