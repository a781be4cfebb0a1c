// The server's API. Paths are relative, so that the page works under a proxy's prefix.

/**
 * @typedef {{start: number, end: number, weight: number}} Source
 * @typedef {{text: string, raw_score: number, kept: boolean}} Attempt
 * @typedef {{text: string, score: number, flagged: boolean, attempts: number, tries?: Attempt[], sources?: Source[]}} Chunk
 * @typedef {{chunks: Chunk[], answers?: {score: number}[], warnings?: string[]}} Game
 * @typedef {{choices?: {delta: {content: string}, finish_reason: string | null}[], game?: Game}} Frame
 * @typedef {{mode: string, eta: number, lambda: number, epsilon: number, chunk_size: number}} Defaults
 * @typedef {{modes: Record<string, Defaults>, sources: boolean, score: boolean}} Profile
 * @typedef {{id: string, max_model_len: number, game: Defaults, game_profile: Profile | null}} Model
 * @typedef {{path: string, body: Record<string, unknown>}} Call
 */

export class KeyError extends Error {}

export class Client {
  key = "";

  /** @returns {Promise<Model>} */
  async model() {
    return (await (await this.#fetch("v1/models", {})).json()).data[0];
  }

  /**
   * Yields a stream's frames, or a plain reply as the only one.
   * @param {Call} call
   * @param {AbortSignal} signal
   * @returns {AsyncGenerator<Frame>}
   */
  async *frames({ path, body }, signal) {
    const response = await this.#fetch(path, { method: "POST", body: JSON.stringify(body), signal });
    if (!body.stream || !response.body) return yield await response.json();
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ; ) {
      const { value } = await reader.read().catch(() => ({ value: undefined }));
      if (value === undefined) throw new Error("The connection broke before the answer was complete.");
      const events = (rest + value).split("\n\n");
      rest = events.pop() ?? "";
      for (const data of events.map((event) => event.slice("data: ".length))) {
        signal.throwIfAborted();
        if (data === "[DONE]") return;
        const frame = JSON.parse(data);
        if (frame.error) throw new Error(`The server stopped: ${frame.error.message}.`);
        yield frame;
      }
    }
  }

  /**
   * @param {string} path
   * @param {RequestInit} options
   * @returns {Promise<Response>}
   */
  async #fetch(path, options) {
    if (/[^ -~]/.test(this.key)) throw new KeyError("An API key has only ASCII characters.");
    const headers = { "Content-Type": "application/json", ...(this.key && { Authorization: `Bearer ${this.key}` }) };
    const response = await fetch(path, { ...options, headers }).catch((cause) => {
      throw new Error("The server cannot be reached.", { cause });
    });
    if (response.ok) return response;
    if (response.status === 401) throw new KeyError(this.key ? "The API key is wrong." : "Enter the API key above.");
    // A proxy's error is not JSON.
    const message = (await response.json().catch(() => null))?.error?.message;
    throw new Error(`The server refused this: ${message ?? `status ${response.status}`}.`);
  }
}
