"""Measures game beside llama.cpp, and against itself, for docs/performance.md.

Every figure comes from a fresh server. Results are appended to --out as they arrive, and a second
run skips those that are there.
"""

import argparse
import gzip
import json
import statistics
import subprocess
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

GAME = Path(__file__).resolve().parent.parent / "target" / "release" / "game"
PORT = "8731"
URL = f"http://127.0.0.1:{PORT}"
# The fastest of llama.cpp's n-gram settings on the training prompts.
NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3".split()  # noqa: SIM905
PEER_TYPES = {"bf16": "bf16", "int8": "q8_0"}

Result = dict[str, Any]
Cases = Iterator[tuple[str, Callable[[], Result]]]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("groups", nargs="+", choices=["headline", "modes", "latency", "wide", "quality"])
parser.add_argument("--qa", type=Path, required=True, help="gzipped JSONL of context, question and answers")
parser.add_argument("--summaries", type=Path, required=True, help="gzipped JSONL of context")
parser.add_argument("--llama-server", required=True)
parser.add_argument("--gguf", required=True, help="a path with {size} and {type}, as in 360M and q8_0")
parser.add_argument("--threads", default="2")
parser.add_argument("--out", type=Path, required=True)
args = parser.parse_args()
DATA = ["--input", str(args.qa), str(args.summaries)]


def model(size: str) -> list[str]:
    return ["--model", f"HuggingFaceTB/SmolLM2-{size}-Instruct", "--threads", args.threads]


def ours(*flags: str, size: str = "360M") -> list[str]:
    # Only the default model has a profile.
    mode = "detect" if size == "360M" else "off"
    return [str(GAME), "serve", *model(size), "--port", PORT, "--mode", mode, *flags]


def peer(weights: str, *flags: str, size: str = "360M", slots: int = 8, context: int = 2048) -> list[str]:
    gguf = args.gguf.format(size=size, type=PEER_TYPES[weights])
    sizes = ["-t", args.threads, "-np", str(slots), "-c", str(slots * context)]
    return [args.llama_server, "-m", gguf, "--port", PORT, *sizes, *flags]


@contextmanager
def serving(command: list[str]) -> Iterator[Result]:
    """Yields a result to add to, with the time to ready. Peak memory is added at the end."""
    started = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while True:
            try:
                urllib.request.urlopen(f"{URL}/health").close()
                break
            except urllib.error.URLError:
                if process.poll() is not None:
                    raise
                time.sleep(0.01)
        result: Result = {"ready_seconds": time.monotonic() - started}
        yield result
        peak = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
        result["peak_mb"] = int(peak) * 1024 / 1e6
    finally:
        process.kill()
        process.wait()


def bench(command: list[str], *flags: object) -> Result:
    with serving(command) as result:
        result |= json.loads(
            subprocess.check_output([GAME, "bench", "--url", URL, "--json", *map(str, flags)])
        )
    return result


def post(body: Result) -> Any:
    data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
    return urllib.request.urlopen(urllib.request.Request(f"{URL}/v1/chat/completions", data, headers))


def rows(path: Path) -> list[Result]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def question(words: int, text: str) -> Result:
    document = " ".join(row["context"] for row in rows(args.summaries)).split()[:words]
    return {"messages": [{"role": "user", "content": f"Document: {' '.join(document)}\n\n{text}"}]}


def headline() -> Cases:
    for weights in PEER_TYPES:
        for clients, requests in [(1, 16), (8, 24)]:
            servers = {
                "game": ours("--weights", weights),
                "peer": peer(weights),
                "n-gram": peer(weights, *NGRAM),
            }
            # Once more at the end, since a shared machine's speed drifts.
            for name, command in (servers | {"game again": servers["game"]}).items():
                load = [*DATA, "--requests", requests, "--concurrency", clients]
                yield f"{weights}, {clients} clients, {name}", partial(bench, command, *load)


def modes() -> Cases:
    games = {
        "off": {"mode": "off"},
        "detect": {},
        "edit": {"mode": "edit"},
        "all retried": {"mode": "edit", "lambda": 1},
    }
    for clients, repeats in [(1, 2), (8, 1)]:
        for repeat in range(repeats):
            for name, game in games.items():
                load = [
                    *DATA,
                    "--requests",
                    16,
                    "--concurrency",
                    clients,
                    "--body",
                    json.dumps({"game": game}),
                ]
                yield f"{name}, {clients} clients, run {repeat}", partial(bench, ours(), *load)


def second_question() -> Result:
    with serving(ours()) as result:
        for name, text in [("first", "What happened in the end?"), ("second", "Who is mentioned first?")]:
            body, started = question(1470, text) | {"max_tokens": 1}, time.monotonic()
            usage = json.load(post(body))["usage"]
            result[name] = {"seconds": time.monotonic() - started} | usage
    return result


def stall(mode: str) -> Result:
    """The longest wait for a stream's next frame while a long prompt is prefilled."""
    long, gaps = question(5700, "Summarize it.") | {"max_tokens": 1}, []
    with serving(ours()) as result:
        body = question(150, "Tell the story at length.") | {"ignore_eos": True, "game": {"mode": mode}}
        stream = post(body | {"stream": True})
        stream.readline()
        prefill = threading.Thread(target=lambda: result.update(json.load(post(long))["usage"]))
        prefill.start()
        while prefill.is_alive():
            started = time.monotonic()
            stream.readline()
            gaps.append(time.monotonic() - started)
        result |= {"longest_gap_seconds": max(gaps), "seconds": sum(gaps)}
    return result


def latency() -> Cases:
    yield "second question", second_question
    yield "stall, edit", partial(stall, "edit")


def generate(requests: int) -> Result:
    """The rows that `game bench` takes, through `game generate`, start-up included."""
    pairs = zip(rows(args.qa), rows(args.summaries), strict=False)
    lines = [json.dumps(row) for pair in pairs for row in pair][:requests]
    command = [
        str(GAME),
        "generate",
        *model("360M"),
        "--mode",
        "detect",
        "--max-tokens",
        "72",
        "--input",
        "-",
    ]
    started = time.monotonic()
    replies = subprocess.check_output(command, input="\n".join(lines).encode()).splitlines()
    tokens = sum(json.loads(reply)["usage"]["completion_tokens"] for reply in replies)
    return {"output_tokens_per_second": tokens / (time.monotonic() - started)}


def wide() -> Cases:
    def both(name: str, game: list[str], other: list[str], *load: object) -> Cases:
        yield f"{name}, game", partial(bench, game, *load)
        yield f"{name}, peer", partial(bench, other, *load)

    few = [*DATA, "--requests", 4]
    for size in ("135M", "1.7B"):
        yield from both(size, ours(size=size), peer("bf16", *NGRAM, size=size), *few)
    # Random prompts make a model repeat itself, which would flatter drafts, so neither side has them.
    for prompt, answer, requests in [(20, 72, 4), (2000, 72, 1), (8000, 72, 1), (20, 500, 1)]:
        load = ["--prompt-tokens", prompt, "--max-tokens", answer, "--requests", requests]
        yield from both(
            f"{prompt} in, {answer} out", ours("--draft", "off"), peer("bf16", slots=1, context=8192), *load
        )
    # The two sides sample different text, so its length is fixed.
    sampled = {"temperature": 0.8, "top_p": 0.9, "top_k": 0, "min_p": 0, "seed": 1, "ignore_eos": True}
    for name, body in [("top_p", sampled), ("logprobs", {"logprobs": True, "top_logprobs": 5})]:
        yield from both(name, ours(), peer("bf16", *NGRAM), *few, "--body", json.dumps(body))
    yield from both(
        "32 clients", ours(), peer("bf16", slots=32), *DATA, "--requests", 32, "--concurrency", 32
    )
    yield "generate", partial(generate, 24)
    for isa in ("avx2", "portable"):
        yield isa, partial(bench, ours("--isa", isa), *few)


def answers(weights: str, part: list[Result]) -> list[Result]:
    def ask(row: Result) -> Result:
        text = "Answer the question based on the information in the document.\n\n"
        text += f"Document: {row['context']}\n\nQuestion: {row['question']}"
        reply = json.load(post({"messages": [{"role": "user", "content": text}], "max_tokens": 72}))
        answer = reply["choices"][0]["message"]["content"].lower()
        return {
            "match": any(gold.lower() in answer for gold in row["answers"]),
            "chunks": reply["game"]["chunks"],
        }

    with serving(ours("--weights", weights)), ThreadPoolExecutor(32) as pool:
        return list(pool.map(ask, part))


def compare_weights(part: list[Result]) -> Result:
    """Scores are compared on the chunks up to the first where the two texts differ."""
    pairs = list(zip(answers("bf16", part), answers("int8", part), strict=True))
    differences = []
    for first, second in pairs:
        for a, b in zip(first["chunks"], second["chunks"], strict=False):
            if a["token_ids"] != b["token_ids"]:
                break
            differences.append(abs(a["score"] - b["score"]))
    return {
        "rows": len(pairs),
        "bf16_matches": sum(a["match"] for a, _ in pairs),
        "int8_matches": sum(b["match"] for _, b in pairs),
        "disagreements": sum(a["match"] != b["match"] for a, b in pairs),
        "chunks_compared": len(differences),
        "mean_score_difference": statistics.mean(differences),
    }


def quality() -> Cases:
    questions = rows(args.qa)
    for start in range(0, len(questions), 90):
        yield f"int8 quality, from row {start}", partial(compare_weights, questions[start : start + 90])


def main() -> None:
    args.out.touch()
    done = {json.loads(line)["case"] for line in args.out.read_text().splitlines()}
    groups = {cases.__name__: cases for cases in (headline, modes, latency, wide, quality)}
    for group in args.groups:
        for name, measure in groups[group]():
            if name not in done:
                line = json.dumps({"case": name} | measure())
                print(line, flush=True)
                with args.out.open("a") as out:
                    print(line, file=out)


if __name__ == "__main__":
    main()
