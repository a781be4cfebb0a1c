"""What an operator relies on: keys, limits, logs and metrics."""

import json
import re
import signal
import socket
import subprocess

import httpx
import pytest
from harness import BINARY, MODELS, ROOT, Server, eventually, fails, full_profile, tool, user
from test_serving import long_server, send

CHAIN = ["--model", MODELS / "chain", "--mode", "off"]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def connect(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_come_from_flags_and_a_file_as_people_save_it(tmp_path, encoding):
    (tmp_path / "keys").write_bytes("one\r\n\r\n# two\r\n  three \r\nfour".encode(encoding))
    with Server(*CHAIN, "--api-key", "a,b", "--api-key", "c", "--api-key-file", tmp_path / "keys") as server:
        keys = ["one", "three", "four", "a,b", "c", "# two", "two", "a", "ONE"]
        statuses = [server.http.get("/v1/models", headers=bearer(key)).status_code for key in keys]
        assert statuses == [200] * 5 + [401] * 4
        for path in "/health", "/metrics", "/openapi.json", "/", "/web/app.js":
            assert server.http.get(path).status_code == 200
        assert server.post(prompt="A", response="B").status_code == 401


def test_a_key_that_cannot_work_stops_the_start_and_is_not_shown(tmp_path):
    for text, words in ("\n# none\n", "holds no key"), ("fine\nsécret", "line 2"):
        (tmp_path / "keys").write_text(text, encoding="utf-8")
        error = fails("serve", *CHAIN, "--api-key-file", tmp_path / "keys")
        assert words in error and str(tmp_path / "keys") in error and "sécret" not in error
    assert "--api-key" in fails("serve", *CHAIN, env={"GAME_API_KEY": ""})


def test_each_key_has_a_prefix_cache_of_its_own():
    with Server(*CHAIN, "--api-key", "a", "--api-key", "b") as server:
        replies = [
            server.http.post("/v1/completions", json={"prompt": "0" * 100}, headers=bearer(key))
            for key in "abab"
        ]
    assert [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [
        0,
        0,
        99,
        99,
    ]


def test_cors_is_off_unless_an_origin_is_named(chain):
    def allowed(server, origin):
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        responses = [
            server.http.options("/v1/completions", headers={"Origin": origin} | asks),
            server.http.post("/v1/completions", headers={"Origin": origin}),
        ]
        return {response.headers.get("access-control-allow-origin") for response in responses}

    assert allowed(chain, "https://a.example") == {None}
    with Server(
        *CHAIN, "--api-key", "k", "--allow-origin", "https://A.example/, https://b.example"
    ) as server:
        assert allowed(server, "https://a.example") == {"https://a.example"}
        assert allowed(server, "https://c.example") == {None}
    assert "expected an origin" in fails("serve", *CHAIN, "--allow-origin", "a.example")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (lambda: b" " * (17 << 20), 413, "16 MiB"),
        (lambda: iter([b" " * (1 << 20)] * 17), 413, "16 MiB"),
        (lambda: b'{"prompt": "A", "x": ' + b"[" * 100_000, 400, "recursion limit"),
        (lambda: {"prompt": ["A"] * 2049}, 400, "2048"),
        (
            lambda: {"prompt": ["A"] * 16, "n": 128, "max_tokens": 1000},
            400,
            "2048 choices × 1000 tokens × 2 attempts",
        ),
        (
            lambda: {"messages": user("A"), "n": 128, "game": {"max_attempts": 16}, "max_tokens": 10**6},
            400,
            "context length",
        ),
        (lambda: {"prompt": ["0" * 1100, "0" * 1200, "0"]}, 400, "the prompt has 1200"),
        (lambda: {"prompt": "A", "logit_bias": {"0" * n: 1 for n in range(1, 400)}}, 400, "more entries"),
        (lambda: {"prompt": [1] * 3_000_000}, 400, "has at least 3000000"),
        (lambda: {"messages": user("") * 100_000}, 400, "has at least 100000"),
        (lambda: {"prompt": "A", "response": "0 " * 5_000_000}, 400, "the response has at least"),
    ],
)
def test_a_request_past_a_limit_is_refused_in_openais_shape(chain, body, status, words):
    body = body()
    response = (
        chain.post(**body) if isinstance(body, dict) else chain.http.post("/v1/completions", content=body)
    )
    assert response.status_code == status and words in response.json()["error"]["message"]


def test_idle_and_slow_connections_are_closed():
    with Server(*CHAIN, "--idle-seconds", 1) as server, connect(server) as idle, connect(server) as slow:
        slow.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        assert idle.recv(1) == b"" and slow.recv(100).startswith(b"HTTP/1.1 408")


def test_idle_connections_lock_no_one_out():
    with Server(*CHAIN, "--max-connections", 1) as server, connect(server), connect(server) as beyond:
        response = server.post(prompt="X")
        assert (response.status_code, response.headers["connection"]) == (200, "close")
        assert beyond.recv(1) == b""


FLOOD = {"prompt": "0", "n": 8, "max_tokens": 4000, "logprobs": 20, "stream": True, "game": {"mode": "off"}}


def test_a_stream_that_is_not_read_pauses_holds_no_blocks_and_resumes_whole(tmp_path):
    with (
        long_server(tmp_path) as server,
        server.http.stream("POST", "/v1/completions", json=FLOOD) as response,
    ):
        eventually(lambda: server.metrics()["game_requests_paused"] == 8)
        assert server.metrics()["vllm:kv_cache_usage_perc"] == 0
        texts = [""] * 8
        for line in response.iter_lines():
            for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else []:
                texts[choice["index"]] += choice["text"]
    assert texts == ["1234567890" * 400] * 8


def test_a_stream_that_is_never_read_is_dropped(tmp_path):
    with long_server(tmp_path, "--idle-seconds", 1) as server, send(server, FLOOD):
        eventually(lambda: 'finished_reason="abort",model_name' in server.http.get("/metrics").text)
        eventually(
            lambda: (
                server.metrics()["game_requests_paused"] + server.metrics()["vllm:num_requests_running"] == 0
            )
        )


def test_after_sigterm_it_is_unready_and_still_serves_until_a_second_signal():
    with Server(*CHAIN, "--unready-seconds", 600) as server:
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert server.ask(prompt="X")["choices"][0]["text"] == "YZ"
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0


def test_logs_carry_request_ids_and_no_text_or_keys(tmp_path):
    flags = [
        "--profile",
        full_profile(MODELS / "chain", tmp_path),
        "--api-key",
        "sesame",
        "--log-format",
        "json",
    ]
    with Server("--model", MODELS / "chain", *flags, env={"RUST_LOG": "trace"}) as server:
        server.http.headers.update(bearer("sesame"))
        ids = [
            server.http.post(
                "/v1/completions", json={"prompt": "zebra A"}, headers={"X-Request-Id": "proxy-1"}
            ),
            server.post(prompt="A", game={"zebra": 1}),
            server.http.get("/v1/models/zebra", headers={"X-Request-Id": '" zebra'} | bearer("zebra")),
        ]
        ids = [response.headers["x-request-id"] for response in ids]
        server.process.terminate()
        server.process.wait(60)
        log = server.log.read()
    lines = {line["span"]["request_id"]: line for line in map(json.loads, log.splitlines()) if "span" in line}
    assert ids[0] == "proxy-1" and (lines["proxy-1"]["outcome"], lines["proxy-1"]["completion_tokens"]) == (
        "done",
        16,
    )
    assert [lines[id]["status"] for id in ids[1:]] == [400, 401]
    assert not re.search("zebra|sesame|BCDEF", log)


def test_a_log_that_no_one_reads_holds_up_no_request():
    with subprocess.Popen(
        [BINARY, "serve", "--port", "0", *CHAIN], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(line for line in process.stderr if "listening on" in line).split()[-1]
            with httpx.Client(base_url=url) as client:
                assert all(
                    client.post("/v1/completions", json={"prompt": "X"}).is_success for _ in range(1000)
                )
        finally:
            process.kill()


def test_metrics_agree_with_the_replies(tmp_path):
    model = MODELS / "qwen2"
    with Server(
        "--model", model, "--profile", full_profile(model, tmp_path), "--served-model-name", 'a"\\\n'
    ) as server:
        body = {"prompt": "abc " * 20, "max_tokens": 40, "n": 2, "ignore_eos": True}
        replies = [server.ask(**body, game={"lambda": limit, "flag_below": limit}) for limit in (0, 0.5, 1)]
        server.post(prompt="")
        metrics = eventually(lambda: (found := server.metrics())["vllm:num_requests_running"] == 0 and found)
    chunks = [chunk for reply in replies for chunk in reply["game"]["chunks"]]
    expected = {
        "vllm:prompt_tokens_total": sum(reply["usage"]["prompt_tokens"] for reply in replies),
        "vllm:prefix_cache_hits_total": sum(
            reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies
        ),
        "vllm:generation_tokens_total": 240,
        "vllm:request_success_total": 6,
        "vllm:time_to_first_token_seconds_count": 6,
        "vllm:kv_cache_usage_perc": 0,
        "game_chunks_scored_total": 30,
        "game_chunks_flagged_total": sum(chunk["flagged"] for chunk in chunks),
        "game_chunks_regenerated_total": sum(chunk["attempts"] > 1 for chunk in chunks),
        "game_discarded_tokens_total": sum(reply["game"]["discarded_tokens"] for reply in replies),
        "game_chunk_score_sum": sum(chunk["score"] for chunk in chunks),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert 0 < metrics["game_draft_accepted_tokens_total"] <= metrics["game_draft_tokens_total"]


def test_promtool_accepts_the_metrics_and_the_dashboard_and_docs_name_them(chain, tmp_path):
    chain.ask(prompt="A")
    text = chain.http.get("/metrics").text
    # Its linter objects to the colon in each of vLLM's names, and to nothing else.
    linted = subprocess.run(
        [tool("promtool"), "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert all(
        re.fullmatch(r"vllm:\w+ metric names should not contain ':'", line)
        for line in linted.stderr.splitlines()
    )
    subprocess.run(
        ["promtool", "check", "metrics"], input=text.replace("vllm:", "vllm_"), text=True, check=True
    )

    panels = json.loads((ROOT / "deploy/helm/game/dashboards/game.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]
    ]
    rules = [{"record": f"query{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.json"], check=True)
    assert set(re.findall(r"(?:vllm:|game_)\w+", " ".join(queries))) <= set(chain.metrics())
    documented = re.findall(r"`((?:vllm:|game_)\w+)`", (ROOT / "docs/operations.md").read_text())
    assert set(documented) == set(re.findall(r"^# TYPE (\S+)", text, re.MULTILINE))


def test_schemathesis_finds_no_fault_and_no_reply_that_breaks_the_schema(qwen, tmp_path):
    command = [
        ROOT / ".venv/bin/schemathesis",
        "run",
        f"{qwen.url}/openapi.json",
        "--seed=1",
        "--max-examples=40",
    ]
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    result = subprocess.run(
        [*command, f"--checks={checks}", "--suppress-health-check=all"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
