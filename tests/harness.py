"""Runs the real binary, and talks to it as clients do."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import openai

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


def copy_model(name, folder, **config):
    model = shutil.copytree(MODELS / name, folder / name)
    edit_json(model / "config.json", **config)
    return model


def edit_json(path, **changes):
    """Sets keys, and removes those given as `...`."""
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))


class Server:
    def __init__(self, *args, env=None):
        self.log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        with open(self.log.name, "w") as log:
            self.process = subprocess.Popen(
                [BINARY, "serve", "--port", "0", *map(str, args)], stderr=log, env=environment(env)
            )
        while not (found := re.search(r"listening on (\S+)\n", Path(self.log.name).read_text())):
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
        return "/v1/chat/completions" if "messages" in body else "/v1/completions"

    def post(self, **body):
        return self.http.post(self.path(body), json=body)

    def ask(self, **body):
        response = self.post(**body)
        assert response.status_code == 200, response.text
        return response.json()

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


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("message") or choice["delta"])["content"]


def user(content):
    return [{"role": "user", "content": content}]
