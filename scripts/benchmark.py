"""Measures game beside llama.cpp, and against itself, for docs/performance.md.

Every figure comes from a fresh server. Results are appended to --out as they arrive, and a second
run skips those that are there.
"""

import argparse
import json
import statistics
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from serving import PORT, ROOT, Cases, Result, load, post, prompt, record, rows, score_differences, serving

GAME = ROOT / "target" / "release" / "game"
# The fastest of llama.cpp's n-gram settings on the training prompts.
NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3".split()  # noqa: SIM905
PEER_TYPES = {"bf16": "bf16", "int8": "q8_0"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "groups", nargs="+", choices=["headline", "default", "modes", "latency", "wide", "quality"]
)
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


def ours(*flags: str, size: str = "360M", mode: str = "detect") -> list[str]:
    # Only the default model has a profile.
    mode = mode if size == "360M" else "off"
    return [str(GAME), "serve", *model(size), "--port", PORT, "--mode", mode, *flags]


def peer(weights: str, *flags: str, size: str = "360M", slots: int = 8, context: int = 2048) -> list[str]:
    gguf = args.gguf.format(size=size, type=PEER_TYPES[weights])
    sizes = ["-t", args.threads, "-np", str(slots), "-c", str(slots * context)]
    return [args.llama_server, "-m", gguf, "--port", PORT, *sizes, *flags]


def bench(command: list[str], *flags: object) -> Result:
    with serving(command) as result:
        result |= load(GAME, *flags)
    return result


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
                flags = [*DATA, "--requests", requests, "--concurrency", clients]
                yield f"{weights}, {clients} clients, {name}", partial(bench, command, *flags)


def default() -> Cases:
    """The built-in profile's own mode, between unguarded runs of our own and of the peer."""
    for clients, requests, peer_flags in [(1, 16, NGRAM), (8, 24, [])]:
        servers = {"off": ours(mode="off"), "steer": ours(mode="steer"), "peer": peer("bf16", *peer_flags)}
        for name, command in servers.items():
            flags = [*DATA, "--requests", requests, "--concurrency", clients]
            yield f"default, {clients} clients, {name}", partial(bench, command, *flags)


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
                flags = [
                    *DATA,
                    "--requests",
                    16,
                    "--concurrency",
                    clients,
                    "--body",
                    json.dumps({"game": game}),
                ]
                yield f"{name}, {clients} clients, run {repeat}", partial(bench, ours(), *flags)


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
    def both(name: str, game: list[str], other: list[str], *flags: object) -> Cases:
        yield f"{name}, game", partial(bench, game, *flags)
        yield f"{name}, peer", partial(bench, other, *flags)

    few = [*DATA, "--requests", 4]
    for size in ("135M", "1.7B"):
        yield from both(size, ours(size=size), peer("bf16", *NGRAM, size=size), *few)
    # Random prompts make a model repeat itself, which would flatter drafts, so neither side has them.
    for length, answer, requests in [(20, 72, 4), (2000, 72, 1), (8000, 72, 1), (20, 500, 1)]:
        flags = ["--prompt-tokens", length, "--max-tokens", answer, "--requests", requests]
        yield from both(
            f"{length} in, {answer} out", ours("--draft", "off"), peer("bf16", slots=1, context=8192), *flags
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
        reply = json.load(post({"messages": [{"role": "user", "content": prompt(row)}], "max_tokens": 72}))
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
    differences = [each for a, b in pairs for each in score_differences(a["chunks"], b["chunks"])]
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
    groups = {cases.__name__: cases for cases in (headline, default, modes, latency, wide, quality)}
    for group in args.groups:
        record(groups[group](), args.out)


if __name__ == "__main__":
    main()
