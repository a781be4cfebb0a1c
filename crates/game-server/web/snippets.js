// A request, as a program. The key is read from the environment, so that it is never copied.

/** @import { Call } from "./api.js" */

/**
 * @param {string} text
 * @returns {string}
 */
function shellWord(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

/**
 * @param {unknown} value
 * @returns {string}
 */
function literal(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object" || !value) return JSON.stringify(value);
  const entries = Object.entries(value).map(([key, item]) => `${literal(key)}: ${literal(item)}`);
  return `{${entries.join(", ")}}`;
}

/**
 * @param {Call} call
 * @param {boolean} keyed
 * @returns {string}
 */
export function curl({ path, body }, keyed) {
  return [
    `curl -N ${shellWord(new URL(path, document.baseURI).href)}`,
    "-H 'Content-Type: application/json'",
    ...(keyed ? ['-H "Authorization: Bearer $GAME_API_KEY"'] : []),
    `-d ${shellWord(JSON.stringify(body))}\n`,
  ].join(" \\\n  ");
}

/**
 * @param {Call} call
 * @param {boolean} keyed
 * @returns {string}
 */
export function python({ body }, keyed) {
  const { game, ...standard } = body;
  const url = literal(new URL("v1", document.baseURI).href);
  const start = `${keyed ? "import os\n\n" : ""}from openai import OpenAI

client = OpenAI(base_url=${url}, api_key=${keyed ? 'os.environ["GAME_API_KEY"]' : '"unused"'})`;
  const show = `print(f"{chunk['score']:.2f} {chunk['text']!r}")`;
  if (!body.stream) {
    return `${start}
reply = client.post("/score", cast_to=object, body=${literal(body)})
for chunk in reply["game"]["chunks"]:
    ${show}
`;
  }
  const keywords = Object.entries({ ...standard, extra_body: { game } });
  return `${start}
stream = client.chat.completions.create(
${keywords.map(([key, value]) => `    ${key}=${literal(value)},`).join("\n")}
)
for frame in stream:
    if not hasattr(frame, "game"):
        print(frame.choices[0].delta.content, end="")
        continue
    for chunk in frame.game["chunks"]:
        ${show}
`;
}
