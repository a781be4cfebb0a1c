// Asks a server through openai-node, and prints what came back. test_clients.py runs it.

import OpenAI from "openai";

const [url, model] = process.argv.slice(2);
const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: "unused" });
const request = { model, messages: [{ role: "user", content: "Hi" }], game: { chunk_size: 4 } };

let chunks = "";
const stream = client.chat.completions.stream({ ...request, stream_options: { include_usage: true } });
for await (const frame of stream) chunks += frame.game?.chunks[0].text ?? "";

console.log(
  JSON.stringify({
    plain: (await client.chat.completions.create(request)).choices[0].message.content,
    streamed: await stream.finalContent(),
    chunks,
    completion: (await client.completions.create({ model, prompt: "X" })).choices[0].text,
    refusal: await client.chat.completions.create({ ...request, n: 0 }).catch((error) => error.status),
  }),
);
