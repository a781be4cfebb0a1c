"""`game generate` and `game bench`."""

import gzip
import json

import pytest
from harness import MODELS, fails, import_lens, succeeds, text_of, user

ROWS = [
    {"prompt": "a document", "max_tokens": 9, "game": {"mode": "steer"}},
    {"messages": user("Café?"), "n": 2, "temperature": 1, "seed": 1},
    {"id": 7, "context": "The tower is tall.", "question": "What is tall?"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def generate(tmp_path):
    profile = import_lens(MODELS / "qwen2", tmp_path)
    return [
        "generate",
        "--model",
        MODELS / "qwen2",
        "--profile",
        profile,
        "--weights",
        "f32",
        "--max-tokens",
        12,
    ]


def answers(output):
    return [(reply["choices"], reply["game"]) for reply in map(json.loads, output.split("\n")[:-1])]


def test_a_batch_gets_the_servers_replies(generate, qwen):
    replies = answers(succeeds(*generate, "--chunk-size", 3, "--input", "-", input=LINES))
    question = "Answer the question based on the information in the document.\n\n"
    question += "Document: The tower is tall.\n\nQuestion: What is tall?"
    for reply, row in zip(replies, [*ROWS[:2], {"messages": user(question)}], strict=True):
        expected = qwen.ask(**{"max_tokens": 12} | row | {"game": {"chunk_size": 3} | row.get("game", {})})
        assert reply == (expected["choices"], expected["game"])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("windows.jsonl", ("\ufeff" + LINES.replace("\n", "\r\n \r\n")).encode()),
        ("powershell.jsonl", LINES.encode("utf-16")),
        ("joined.jsonl", LINES.replace("\n{", "\n\ufeff{").strip().encode()),
        ("packed.JSONL.GZ", gzip.compress(LINES.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_batch_reads_the_same_however_it_was_saved(generate, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    expected = answers(succeeds(*generate, "--input", "-", input=LINES))
    assert answers(succeeds(*generate, "--input", tmp_path / name)) == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("{", "JSON object"),
        ('{"text": "x"}', '"prompt"'),
        ('{"context": "x", "Question": "y"}', 'must be spelt "question"'),
        ('{"context": " "}', "the document is empty"),
        ('{"prompt": "x", "top_p": 2}', "top_p"),
    ],
)
def test_a_bad_row_is_named_before_any_output(generate, line, words):
    error = fails(*generate, "--input", "-", input=LINES + "\n" + line)
    assert "line 5" in error and words in error


def test_one_prompt_prints_plain_text(generate, qwen, tmp_path):
    def served(**body):
        return text_of(qwen.ask(**body, max_tokens=12)["choices"][0]).replace("\r", "\n") + "\n"

    assert succeeds(*generate, "Hi") == succeeds(*generate, input="Hi") == served(messages=user("Hi"))
    assert succeeds(*generate, "--raw", "Hi") == served(prompt="Hi")
    (tmp_path / "doc.txt").write_bytes("\ufeffOne.\r\nTwo.\r\n".encode())
    summary = "Summarize the document in a few sentences.\n\nDocument: One.\nTwo."
    assert succeeds(*generate, "--document", tmp_path / "doc.txt") == served(messages=user(summary))


def test_chunks_are_coloured_by_score(generate):
    output = succeeds(*generate, "Hi", "--flag-below", 1, env={"CLICOLOR_FORCE": "1", "NO_COLOR": ""})
    assert output.startswith("\x1b[31m\x1b[4m")


def test_bench_counts_what_the_server_reports(chain, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "0"}\n{"prompt": "AX"}\n{"prompt": "5"}\n')
    bench = ["bench", "--url", chain.url, "--max-tokens", 20, "--concurrency", 2]
    report = json.loads(
        succeeds(*bench, "--input", tmp_path / "rows.jsonl", "--skip", 1, "--requests", 2, "--json")
    )
    assert (report["requests"], report["prompt_tokens"], report["output_tokens"]) == (2, 3, 23)
    assert report["output_tokens_per_second"] == pytest.approx(23 / report["seconds"])
    assert " 60 out" in succeeds(*bench, "--prompt-tokens", 10, "--requests", 3)
    assert "has 3 rows" in fails(*bench, "--input", tmp_path / "rows.jsonl")
    assert "game.eta" in fails(*bench, "--prompt-tokens", 10, "--body", '{"game": {"eta": 99}}')
