// Ties the page together: tabs, requests, and what is said about them.

import { Answer, clearEvidence } from "./answer.js";
import { Client, KeyError } from "./api.js";
import { differences } from "./diff.js";
import * as source from "./document.js";
import { byId, make } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { prompt } from "./prompt.js";
import { Settings } from "./settings.js";
import { curl, python } from "./snippets.js";

/** @import { Call, Model } from "./api.js" */
/** @typedef {{model: Model, settings: Settings}} Server */

/** @param {string} id */
const element = (id) => byId(id, HTMLElement);
const [question, response] = [byId("question", HTMLInputElement), byId("response", HTMLTextAreaElement)];
const [key, compare] = [byId("key", HTMLInputElement), byId("compare", HTMLInputElement)];
const stop = byId("stop", HTMLButtonElement);
const regions = [element("answer"), element("plain")];
const tabs = [element("write-tab"), element("check-tab")];

const client = new Client();
/** @type {Server | undefined} */
let server;
let running = new AbortController();
let checking = false;

/** @param {unknown} error `null` clears it. */
function report(error) {
  element("error").textContent = error instanceof Error ? error.message : "";
  if (error instanceof KeyError) {
    element("key-form").hidden = false;
    key.focus();
  }
}

/** @returns {Promise<Server>} */
async function connect() {
  client.key = key.value.trim();
  if (!server) {
    const model = await client.model();
    server ??= { model, settings: new Settings(model) };
    server.settings.checking = checking;
    element("model").textContent = model.id;
  }
  return server;
}

/**
 * The request that the page describes now, and where the document starts in its prompt.
 * @param {Server} server
 * @returns {Call & {offset: number}}
 */
function request({ model, settings }) {
  const { messages, range } = prompt(source.text(), question.value.trim());
  const game = settings.changes;
  if (settings.guarded && model.game_profile?.sources) Object.assign(game, { sources: true, documents: [range] });
  if (checking) {
    if (!response.value.trim()) throw new Error("Paste the response that you want checked.");
    const body = { model: model.id, messages, response: response.value.toWellFormed(), game };
    return { path: "v1/score", body, offset: range.start };
  }
  if (settings.guarded) game.trace = true;
  const body = { model: model.id, messages, max_tokens: settings.maxTokens, stream: true, game };
  return { path: "v1/chat/completions", body, offset: range.start };
}

/** Ends any request, and empties the answer's card. */
function clear() {
  running.abort();
  running = new AbortController();
  setBusy(false);
  for (const id of ["answer", "plain", "verdict", "status", "error"]) element(id).replaceChildren();
  element("plain-column").hidden = element("diff-legend").hidden = true;
  clearEvidence();
}

/** @param {boolean} busy */
function setBusy(busy) {
  // A disabled button would drop the keyboard's place.
  if (!busy && document.activeElement === stop) element(checking ? "check" : "ask").focus();
  stop.disabled = !busy;
  for (const region of regions) region.ariaBusy = String(busy);
}

/** @param {Answer} answer */
function conclude({ chunks, score, warnings, finishReason }) {
  const flagged = chunks.filter((chunk) => chunk.flagged).length;
  const regenerated = chunks.filter((chunk) => chunk.attempts > 1).length;
  const counts = `${chunks.length} ${chunks.length === 1 ? "chunk" : "chunks"}, ${flagged} flagged`;
  const notes = [
    chunks.length ? `${counts}${checking ? "" : `, ${regenerated} regenerated`}. Point at one, or tab to it, for its evidence.` : "Done.",
    finishReason === "length" ? "The reply was cut off at “Most tokens”." : "",
    finishReason === "content_filter" ? "The reply stopped before a flagged chunk." : "",
    ...warnings.map((warning) => `Note: ${warning}.`),
  ];
  element("status").textContent = notes.filter(Boolean).join(" ");
  element("verdict").textContent = score === undefined ? "" : `Score as a whole: ${score.toFixed(2)}`;
}

async function run() {
  clear();
  const mine = running;
  setBusy(true);
  element("status").textContent = "Reading the document…";
  try {
    const call = request(await connect());
    mine.signal.throwIfAborted();
    const comparing = compare.checked && !checking;
    const calls = comparing ? [call, { ...call, body: { ...call.body, game: { mode: "off" } } }] : [call];
    const answers = calls.map((_, index) => new Answer(regions[index], source.text(), call.offset));
    element("plain-column").hidden = element("diff-legend").hidden = !comparing;
    // On a phone, the answer is below the form.
    regions[0].scrollIntoView({ block: "nearest" });
    await Promise.all(answers.map((answer, index) => answer.read(client.frames(calls[index], mine.signal))));
    if (comparing) {
      const ranges = differences(answers[0].text, answers[1].text);
      answers.forEach((answer, index) => answer.mark(ranges[index], index ? "del" : "ins"));
    }
    conclude(answers[0]);
  } catch (error) {
    if (mine !== running) return;
    element("status").textContent = mine.signal.aborted ? "Stopped." : "";
    if (!mine.signal.aborted) report(error);
    mine.abort();
  }
  if (mine === running) setBusy(false);
}

/** @param {typeof curl} write */
async function copy(write) {
  const snippet = element("snippet");
  snippet.textContent = write(request(await connect()), Boolean(client.key));
  snippet.hidden = false;
  try {
    await navigator.clipboard.writeText(snippet.textContent);
    element("copied").textContent = "Copied.";
  } catch {
    // Browsers keep the clipboard from a page that is neither local nor on HTTPS.
    getSelection()?.selectAllChildren(snippet);
    element("copied").textContent = "The browser would not copy it, so it is selected below.";
  }
}

/** @param {HTMLElement} chosen */
function selectTab(chosen) {
  if (chosen.ariaSelected === "true") return;
  checking = chosen === tabs[1];
  for (const tab of tabs) [tab.ariaSelected, tab.tabIndex] = tab === chosen ? ["true", 0] : ["false", -1];
  for (const part of document.querySelectorAll("[data-tab]")) {
    part.toggleAttribute("hidden", part.getAttribute("data-tab") !== (checking ? "check" : "write"));
  }
  element("panel").setAttribute("aria-labelledby", chosen.id);
  if (server) server.settings.checking = checking;
  chosen.focus();
  clear();
}

/** @param {(typeof EXAMPLES)[number]} example */
function fill(example) {
  source.setText(example.text);
  [question.value, response.value] = [example.question, example.response];
}

tabs.forEach((tab, index) => {
  tab.onclick = () => selectTab(tab);
  tab.onkeydown = ({ key }) => void (["ArrowLeft", "ArrowRight"].includes(key) && selectTab(tabs[1 - index]));
});
for (const example of EXAMPLES) {
  const button = element("examples").appendChild(make("button", example.name));
  button.type = "button";
  button.onclick = () => {
    fill(example);
    run();
  };
}
element("panel").onsubmit = (event) => {
  event.preventDefault();
  run();
};
element("key-form").onsubmit = (event) => {
  event.preventDefault();
  connect().then(() => report(null), report);
};
element("summarize").onclick = () => {
  question.value = "";
  run();
};
stop.onclick = () => running.abort();
element("copy-curl").onclick = () => copy(curl).catch(report);
element("copy-python").onclick = () => copy(python).catch(report);
source.listen(report);
// A browser may have restored the reader's own text.
if (source.text()) source.highlight([]);
else fill(EXAMPLES[0]);
connect().catch(report);
