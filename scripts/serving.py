"""What the benchmark scripts share: a fresh server, load against it, and a file of results."""

import gzip
import json
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

Result = dict[str, Any]
Cases = Iterator[tuple[str, Callable[[], Result]]]


def free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


PORT = free_port()
URL = f"http://127.0.0.1:{PORT}"


def memory_mb(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


@contextmanager
def serving(command: list[str]) -> Iterator[Result]:
    """Yields a result to add to, with the time to ready. At the end, peak memory replaces its pid."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        try:
            while True:
                try:
                    urllib.request.urlopen(f"{URL}/health").close()
                    break
                except urllib.error.URLError:
                    if process.poll() is not None:
                        log.seek(0)
                        raise RuntimeError(f"the server did not start:\n{log.read()}") from None
                    time.sleep(0.01)
            result: Result = {"ready_seconds": time.monotonic() - started, "pid": process.pid}
            yield result
            result["peak_mb"] = memory_mb(result.pop("pid"), "VmHWM")
        finally:
            process.kill()
            process.wait()


def load(game: Path, *flags: object) -> Result:
    """Runs `game bench` against the server."""
    return dict(
        json.loads(subprocess.check_output([game, "bench", "--url", URL, "--json", *map(str, flags)]))
    )


def post(body: Result) -> Any:
    path = "score" if "response" in body else "chat/completions" if "messages" in body else "completions"
    data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
    return urllib.request.urlopen(urllib.request.Request(f"{URL}/v1/{path}", data, headers))


def rows(path: Path) -> list[Result]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def prompt(row: Result) -> str:
    """A question about the row's document or, with none, a request for its summary."""
    if "question" not in row:
        return f"Summarize the document in a few sentences.\n\nDocument: {row['context']}"
    text = "Answer the question based on the information in the document.\n\n"
    return text + f"Document: {row['context']}\n\nQuestion: {row['question']}"


def score_differences(first: list[Result], second: list[Result]) -> list[float]:
    """For two answers' chunks, up to the first where their tokens differ."""
    differences = []
    for a, b in zip(first, second, strict=False):
        if a["token_ids"] != b["token_ids"]:
            break
        differences.append(abs(a["score"] - b["score"]))
    return differences


def record(cases: Cases, out: Path | None) -> None:
    """Prints each result and appends it to `out`, skipping the cases that are there already."""
    lines = out.read_text().splitlines() if out and out.exists() else []
    done = {json.loads(line)["case"] for line in lines}
    for name, measure in cases:
        if name not in done:
            line = json.dumps({"case": name} | measure())
            print(line, flush=True)
            if out:
                with out.open("a") as file:
                    print(line, file=file)
