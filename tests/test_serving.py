"""Requests beside each other, limits, hang-ups and shutting down."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
from harness import MODELS, Server, copy_model, fails, import_lens, user

# Hours of work, so that a test ends only if it is cancelled.
ENDLESS = {"prompt": "0", "max_tokens": 100_000, "n": 128}


@contextmanager
def long_server(folder, *flags):
    model = copy_model("chain", folder, max_position_embeddings=200_000)
    with Server(
        "--model", model, "--profile", import_lens(model, folder), "--max-work", 10**9, *flags
    ) as server:
        yield server


def send(server, body):
    """Sends a request and reads nothing."""
    url, data = httpx.URL(server.url), json.dumps(body).encode()
    connection = socket.create_connection((url.host, url.port))
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
    )
    return connection


def wait_for(server, status):
    """Asks until a request gets `status`, which a stream has before it needs a slot."""
    for _ in range(3000):
        with server.http.stream("POST", "/v1/completions", json={"prompt": "X", "stream": True}) as response:
            if response.status_code == status:
                return response
        time.sleep(0.01)
    pytest.fail(f"never got a {status}")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("game", [{"mode": "off"}, {"lambda": 1, "max_attempts": 4, "chunk_size": 256}])
def test_a_hang_up_cancels(tmp_path, stream, game):
    with long_server(tmp_path, "--max-running", 1, "--max-queue", 0) as server:
        with send(server, ENDLESS | {"stream": stream, "game": game}):
            time.sleep(0.3)
            assert wait_for(server, 429).headers["retry-after"] == "1"
        wait_for(server, 200)


def test_a_hang_up_cancels_a_queued_request(tmp_path):
    with long_server(tmp_path, "--max-running", 1, "--max-queue", 1) as server, send(server, ENDLESS):
        time.sleep(0.3)
        with send(server, ENDLESS):
            time.sleep(0.3)
            wait_for(server, 429)
        wait_for(server, 200)


def test_a_client_that_stops_reading_holds_up_no_one(chain):
    # Tens of megabytes, which no socket buffers.
    body = {
        "prompt": "0",
        "n": 64,
        "max_tokens": 1000,
        "logprobs": 20,
        "stream": True,
        "game": {"mode": "off"},
    }
    with send(chain, body) as stalled:
        stalled.recv(1)
        assert chain.choice(prompt="0", max_tokens=1000)["text"] == "1234567890" * 100


def test_overflow_is_refused_with_both_sizes(chain):
    for body, words in [
        (
            {"prompt": "0" * 1020, "max_tokens": 5},
            "1024 tokens, but the prompt has 1020 and the answer needs room for 5",
        ),
        ({"prompt": "0", "max_tokens": 2**64 - 1}, "the prompt has 1 "),
        ({"messages": user("0" * 2000)}, "the prompt has 2018 "),
        ({"prompt": "0 " * 5_000_000}, "the prompt has at least"),
    ]:
        response = chain.post(**body)
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
        assert (
            "this model's maximum context length is" in error["message"].lower() and words in error["message"]
        )


def test_the_last_chunk_may_have_few_positions_left(chain):
    choice = chain.choice(messages=user("0" * 995), game={"lambda": 1})
    assert [len(chunk["token_ids"]) for chunk in choice["game"]["chunks"]] == [8, 3]
    assert (choice["usage"]["total_tokens"], choice["finish_reason"]) == (1024, "length")


def test_answers_do_not_depend_on_load_or_memory(tmp_path, qwen):
    modes = ["off", "detect", "edit", "steer", "resample"]
    bodies = [
        {
            "prompt": f"document {i} " * (1 + i % 5),
            "temperature": i % 2,
            "seed": 7,
            "max_tokens": 60,
            "logprobs": 1,
        }
        | {"ignore_eos": True, "game": {"mode": modes[i % 5], "lambda": 0.9}}
        for i in range(30)
    ]
    flags = ["--profile", import_lens(MODELS / "qwen2", tmp_path), "--weights", "f32", "--kv-memory", "120KB"]
    with Server("--model", MODELS / "qwen2", *flags) as small:
        assert small.client.models.list().data[0].max_model_len < 256
        # Bad requests among them disturb nothing.
        replies = list(
            ThreadPoolExecutor(30).map(lambda body: (small.post(prompt=""), small.ask(**body))[1], bodies)
        )
    for body, reply in zip(bodies, replies, strict=True):
        alone = qwen.ask(**body)
        assert (reply["choices"], reply.get("game")) == (alone["choices"], alone.get("game"))


def test_sigterm_lets_a_stream_finish(tmp_path):
    with long_server(tmp_path) as server:
        stream = server.client.completions.create(model=None, prompt="0", max_tokens=5000, stream=True)
        text = next(stream).choices[0].text
        server.process.send_signal(signal.SIGTERM)
        assert text + "".join(frame.choices[0].text for frame in stream) == "1234567890" * 500
        assert server.process.wait(30) == 0


def test_a_stream_cut_by_the_deadline_ends_in_an_error(tmp_path):
    with long_server(tmp_path, "--drain-seconds", 0) as server:
        stream = server.client.completions.create(model=None, prompt="0", max_tokens=190_000, stream=True)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        assert server.process.wait(30) == 0


def test_the_api_key_guards_v1_only():
    with Server("--model", MODELS / "chain", env={"GAME_API_KEY": "s3cret", "GAME_MODE": "off"}) as server:
        for key in ("s3cre", "s3cret2"):
            with pytest.raises(openai.AuthenticationError):
                server.client.with_options(api_key=key).models.list()
        assert (server.post(prompt="A").status_code, server.http.get("/health").status_code) == (401, 200)
        assert (
            server.client.with_options(api_key="s3cret")
            .completions.create(model=None, prompt="X")
            .choices[0]
            .text
            == "YZ"
        )


def test_an_open_address_needs_a_key():
    assert "--no-auth" in fails(
        "serve", "--model", MODELS / "chain", "--mode", "off", "--host", "0.0.0.0", "--port", 0
    )
