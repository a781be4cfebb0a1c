// The prompt, in the words that `game generate` uses.

/**
 * @typedef {{messages: {role: string, content: string}[], range: {message: number, start: number, end: number}}} Prompt
 */

/**
 * With no question, it asks for a summary. The API counts code points, and JavaScript's strings do not.
 * @param {string} text
 * @param {string} question
 * @returns {Prompt}
 */
export function prompt(text, question) {
  if (!text.trim()) throw new Error("Paste a document first, or try an example.");
  const instruction = question
    ? "Answer the question based on the information in the document."
    : "Summarize the document in a few sentences.";
  const before = `${instruction}\n\nDocument: `;
  const content = before + text + (question && `\n\nQuestion: ${question}`);
  return {
    messages: [{ role: "user", content: content.toWellFormed() }],
    range: { message: 0, start: before.length, end: before.length + [...text].length },
  };
}
