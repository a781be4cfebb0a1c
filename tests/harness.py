"""Runs the real binary, and talks to it as clients do."""

import collections
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
MODELS = FIXTURES / "models"
BINARY = (
    os.environ.get("TEST_BINARY")
    or Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release" / "game"
)
LENS = {
    "weights": [6, -5, 4, -6, 5, -4, 0.5, 1],
    "intercept": -0.5,
    "threshold": 0.5,
    "edit": [[[0, 1, -1, 0.2]] * 4] * 2,
}


def vocabulary(name):
    tokenizer = json.loads((MODELS / name / "tokenizer.json").read_text(encoding="utf-8"))
    return tokenizer["model"]["vocab"] | {
        token["content"]: token["id"] for token in tokenizer["added_tokens"]
    }


BYTES, PIECES = vocabulary("chain"), vocabulary("llama2")


def environment(extra):
    return {key: value for key, value in os.environ.items() if not key.startswith("GAME_")} | (extra or {})


def game(*args, env=None, **kwargs):
    command = [BINARY, *map(str, args)]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=900, env=environment(env), **kwargs
    )


def succeeds(*args, **kwargs):
    result = game(*args, **kwargs)
    assert result.returncode == 0, result.stderr
    return result.stdout


def fails(*args, **kwargs):
    result = game(*args, **kwargs)
    assert result.returncode in (1, 2) and "panicked" not in result.stderr and not result.stdout, result
    return result.stderr


def import_lens(model, folder, lens=LENS):
    (folder / "lens.json").write_text(json.dumps(lens))
    succeeds("profile", "import", folder / "lens.json", "--model", model, "--out", folder / "profile.json")
    return folder / "profile.json"


def full_profile(model, folder):
    """The imported lens, with source heads, and itself as the detector for responses."""
    path = import_lens(model, folder)
    detector = json.loads(path.read_text())["detector"]
    response = {"detector": detector | {"answer": detector}, "flag_below": 0.5, "coverage": None}
    edit_json(path, source_heads=[0, 2, 5], response_detector=response)
    return path


def copy_model(name, folder, **config):
    model = shutil.copytree(MODELS / name, folder / name)
    edit_json(model / "config.json", **config)
    return model


def edit_json(path, **changes):
    """Sets keys, and removes those given as `...`."""
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))


class Server:
    def __init__(self, *args, env=None, port=0):
        self.log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        with open(self.log.name, "w") as log:
            self.process = subprocess.Popen(
                [BINARY, "serve", "--port", str(port), *map(str, args)], stderr=log, env=environment(env)
            )
        while not (found := re.search(r'listening on ([^\s"]+)["\n]', Path(self.log.name).read_text())):
            assert self.process.poll() is None, self.log.read()
            time.sleep(0.01)
        self.url = found[1]
        self.http = httpx.Client(base_url=self.url, timeout=600)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "panicked" not in self.log.read()

    @staticmethod
    def path(body):
        if "response" in body:
            return "/v1/score"
        return "/v1/chat/completions" if "messages" in body else "/v1/completions"

    def post(self, **body):
        return self.http.post(self.path(body), json=body)

    def ask(self, **body):
        response = self.post(**body)
        assert response.status_code == 200, response.text
        return response.json()

    def metrics(self):
        """Each sample's value, summed over its labels."""
        totals = collections.Counter()
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                totals[sample.name] += sample.value
        return totals

    def frames(self, **body):
        response = self.post(**body, stream=True)
        assert response.headers["content-type"] == "text/event-stream", response.text
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        assert all(event.startswith("data: {") and "\n" not in event for event in events)
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def choice(self, **body):
        """The one choice, after checking that a stream and its chunks say the same."""
        reply, frames = self.ask(**body), self.frames(**body)
        [choice] = reply["choices"]
        assert "".join(text_of(frame["choices"][0]) for frame in frames) == text_of(choice)
        assert frames[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
        if "game" in reply and not body.get("echo"):
            assert "".join(chunk["text"] for chunk in reply["game"]["chunks"]) == text_of(choice)
        return choice | {"text": text_of(choice), "usage": reply["usage"], "game": reply.get("game")}


def eventually(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.01)
    raise AssertionError("it never came true")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def tool(name):
    """A program that `.ci/run` installs. Elsewhere, a test that needs one is skipped without it."""
    path = shutil.which(name)
    if not path and not os.environ.get("TEST_ALL"):
        pytest.skip(f"{name} is not installed")
    assert path, f"{name} is not installed"
    return path


def node(script, *args, **options):
    """Runs a script of this folder, and returns what it printed."""
    # This is there once `npm ci` has run.
    tool(ROOT / "node_modules/.bin/tsc")
    return subprocess.check_output([tool("node"), ROOT / "tests" / script, *args], text=True, **options)


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("message") or choice["delta"])["content"]


def user(content):
    return [{"role": "user", "content": content}]


def evenly(folder, template=None, *flags):
    """The chain model, which here attends to every key alike: a sentence's weight is its tokens."""
    model = copy_model("chain", folder, max_position_embeddings=200_000)
    # By hand, since numpy has no bf16.
    data = bytearray((model / "model.safetensors").read_bytes())
    base = 8 + int.from_bytes(data[:8], "little")
    for name, tensor in json.loads(data[8:base]).items():
        if "q_proj" in name:
            start, end = tensor["data_offsets"]
            data[base + start : base + end] = bytes(end - start)
    (model / "model.safetensors").write_bytes(data)
    if template:
        (model / "chat_template.jinja").write_text(template)
    return Server("--model", model, "--profile", full_profile(model, folder), *flags)
