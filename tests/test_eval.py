"""`game eval`, against what the server gives for the same prompts."""

import json
import math
import random
import statistics
from xml.etree import ElementTree

import pytest
from harness import MODELS, fails, import_lens, succeeds, text_of, user
from judge_server import JudgeServer, no_digits
from test_calibrate import MODEL, text, write


@pytest.fixture
def evaluate(tmp_path):
    def run(rows, *flags):
        data = write(tmp_path / "rows.jsonl", rows)
        table = succeeds(*run.command, "--data", data, *flags)
        assert table == (tmp_path / "out" / "report.md").read_text()
        return json.loads((tmp_path / "out" / "report.json").read_text())["sets"][0]["runs"]

    profile = import_lens(MODELS / "qwen2", tmp_path)
    run.command = ["eval", *MODEL, "--profile", profile, "--out", tmp_path / "out", "--max-tokens", 20]
    return run


def test_figures_are_those_of_the_servers_answers(evaluate, qwen):
    rng = random.Random(0)
    rows = [{"messages": user(text(rng, 6))} for _ in range(40)]
    with JudgeServer(no_digits) as judge:
        runs = evaluate(rows, "--run", "steer,prior=learned,eta=3", "--judge", judge.url, "--perplexity")

    right = []
    for run, game in zip(
        runs, [{"mode": "off"}, {"mode": "steer", "prior": "learned", "eta": 3}], strict=True
    ):
        replies = [qwen.ask(**row, max_tokens=20, logprobs=True, game=game) for row in rows]
        texts = [text_of(reply["choices"][0]) for reply in replies]
        assert [answer["text"] for answer in run["answers"]] == texts
        right.append([any(map(str.isalnum, t)) and not any(c in "0123456789" for c in t) for t in texts])
        assert run["right"] == pytest.approx(statistics.mean(right[-1]))
        assert run["tokens"] == pytest.approx(
            statistics.mean(r["usage"]["completion_tokens"] for r in replies)
        )
        logprobs = [
            token["logprob"] for reply in replies for token in reply["choices"][0]["logprobs"]["content"]
        ]
        own_perplexity = pytest.approx(math.exp(-statistics.mean(logprobs)), rel=1e-4)
        assert (run["perplexity"] == own_perplexity) == (game["mode"] == "off")

    differences = [b - a for a, b in zip(*right, strict=True)]
    assert runs[1]["gain"] == pytest.approx(statistics.mean(differences))
    assert runs[1]["interval"] == pytest.approx(1.96 * statistics.stdev(differences) / math.sqrt(40))
    assert runs[1]["interval"] > 0 and sum(band["rows"] for band in runs[1]["by_prompt_tokens"]) == 40


def test_a_sweep_is_plotted(evaluate, tmp_path):
    rows = [{"context": f"Room {i} & <b>.", "question": "Which?", "answers": ["e"]} for i in range(12)]
    runs = evaluate(rows, "--run", "edit", "steer", "--sweep", "eta=0,2", "--limit", 10)
    assert [(run["name"], run["rows"]) for run in runs] == [
        (name, 10) for name in ["off", "edit,eta=0", "edit,eta=2", "steer,eta=0", "steer,eta=2"]
    ]
    assert runs[1]["answers"] == runs[0]["answers"] != runs[4]["answers"]
    plot = ElementTree.parse(tmp_path / "out" / "eta-1.svg")
    assert {"off", "edit", "steer", "eta"} <= {text.strip() for text in plot.getroot().itertext()}
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "eta-1.svg",
        "report.json",
        "report.md",
    ]


def test_with_the_answer_taken_out_only_declining_is_right(evaluate):
    keys = list("bcdefghijk")
    rows = [{"context": f"{i}\n\nThe key is e.", "question": "Key?", "answers": keys} for i in range(20)]
    # Every passage has a digit or an "e", so this row can only be left out.
    rows.append({"context": "1", "question": "Key?", "answers": list("e0123456789")})
    assert evaluate(rows, "--unanswerable")[0]["rows"] == 20
    assert evaluate(rows)[0]["right"] > 0 == evaluate(rows, "--unanswerable")[0]["right"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--run", "edit,etta=2"], "etta"),
        (["--run", "eta=11"], "eta must be"),
        (["--sweep", "eta=1,x"], '"x"'),
    ],
)
def test_a_bad_run_is_named(evaluate, tmp_path, flags, words):
    assert words in fails(*evaluate.command, "--data", write(tmp_path / "a.jsonl", [{"prompt": "a"}]), *flags)
