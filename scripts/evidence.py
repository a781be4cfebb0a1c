#!/usr/bin/env python3
"""Measures sources and `/v1/score` over HTTP. Flags that it does not know go to `game serve`."""

import argparse
import bisect
import collections
import json
import random
import re
import string
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import PORT, ROOT, Result, post, rows, serving

INSTRUCTION = "Answer the question based on the information in the document.\n\nDocument: "


def holds(text: str, answers: list[str]) -> bool:
    def normal(text: str) -> str:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return " ".join(re.sub(r"\b(a|an|the)\b", " ", bare).split())

    return any(normal(answer) and normal(answer) in normal(text) for answer in answers)


def question(row: Result, passages: list[str], **game: object) -> Result:
    content = INSTRUCTION + "\n\n".join(passages) + f"\n\nQuestion: {row['question']}"
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 72, "game": game}


def sources(data: list[Result]) -> Result:
    """Rows have three passages, and the right one is in the middle."""

    def ask(row: Result) -> collections.Counter[str]:
        passages = row["context"].split("\n\n")
        right = passages[len(passages) // 2]
        random.Random(row["question"]).shuffle(passages)
        body = question(row, passages, sources=True)
        prompt, text, counts = body["messages"][0]["content"], "", collections.Counter[str]()
        for chunk in json.load(post(body))["game"]["chunks"]:
            best = chunk["sources"][0]["start"]
            counts["chunks"] += 1
            counts["at the question"] += best >= prompt.rindex("Question: ")
            text += chunk["text"]
            if not counts["right answers"] and holds(text, row["answers"]):
                counts["right answers"] = 1
                end = prompt.index(right) + len(right)
                counts["in the right passage"] = prompt.index(right) < chunk["sources"][0]["end"] <= end
        return counts

    return dict(sum(ThreadPoolExecutor(8).map(ask, data), collections.Counter[str]()))


def cost(data: list[Result]) -> Result:
    """One client, on a cached prompt, which leaves no prefill to hide the cost behind."""
    seconds = {False: 0.0, True: 0.0}
    for row in data:
        post(question(row, [row["context"]]) | {"max_tokens": 1}).read()
        for wanted in False, True, True, False:
            started = time.perf_counter()
            post(question(row, [row["context"]], sources=wanted)).read()
            seconds[wanted] += time.perf_counter() - started
    return {"seconds without": seconds[False], "seconds with": seconds[True]}


def auroc(scored: list[tuple[float, bool]]) -> float:
    wrong = sorted(score for score, faithful in scored if not faithful)
    ranks = [
        bisect.bisect_left(wrong, score) + bisect.bisect(wrong, score)
        for score, faithful in scored
        if faithful
    ]
    return round(sum(ranks) / (2 * len(ranks) * len(wrong)), 3)


def score(data: list[Result]) -> Result:
    """Rows are RAGTruth's: task, prompt, response and spans. A chunk that touches a span is hallucinated."""
    chunks, answers = collections.defaultdict(list), collections.defaultdict(list)
    # Responses to one prompt go together, so that it is read once.
    for row in sorted(data, key=lambda row: row["prompt"]):
        game, end = json.load(post({"prompt": row["prompt"], "response": row["response"]}))["game"], 0
        spans = [(span["start"], span["end"]) if isinstance(span, dict) else span for span in row["spans"]]
        for chunk in game["chunks"]:
            start, end = end, end + len(chunk["text"])
            for task in "all", row["task"]:
                chunks[task].append((chunk["score"], not any(a < end and start < b for a, b in spans)))
        for task in "all", row["task"]:
            answers[task].append((game["answers"][0]["score"], not spans))
    return {
        task: {
            "responses": len(answers[task]),
            "chunk AUROC": auroc(chunks[task]),
            "answer AUROC": auroc(answers[task]),
        }
        for task in chunks
    }


def main() -> None:
    measures = {"sources": sources, "cost": cost, "score": score}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("data", type=Path)
    parser.add_argument("--limit", type=int, help="use only the first rows")
    parser.add_argument("--game", default=ROOT / "target/release/game")
    args, flags = parser.parse_known_args()
    with serving([str(args.game), "serve", "--port", PORT, *flags]):
        print(json.dumps(measures[args.measure](rows(args.data)[: args.limit])))


if __name__ == "__main__":
    main()
