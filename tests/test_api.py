"""OpenAI's wire contract, and the `game` field."""

import json
import math
import random

import openai
import pytest
from harness import BYTES, text_of, user

MODEL = "org/tiny"


def test_models_and_health(chain):
    [model] = chain.client.models.list().data
    assert (model.id, model.max_model_len, model.game["lambda"], model.game["epsilon"]) == (
        MODEL,
        1024,
        0.5,
        1e-4,
    )
    assert chain.client.models.retrieve(MODEL) == model
    assert chain.http.get(f"/v1/models/{MODEL}").json()["id"] == MODEL
    assert chain.http.get("/health").status_code == 200
    with pytest.raises(openai.NotFoundError) as error:
        chain.client.completions.create(model="other", prompt="A")
    assert error.value.code == "model_not_found"


def test_replies_validate_against_the_sdks_types(chain):
    body = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 2}
    reply = chain.ask(**body)
    openai.types.chat.ChatCompletion.model_validate(reply)
    assert reply["choices"][0]["message"] == {
        "role": "assistant",
        "content": "ABCDEFGHIJKLMNOPQRSTUVWXYZ",
        "refusal": None,
    }
    assert (
        reply["usage"]["completion_tokens"]
        == 27
        == reply["usage"]["total_tokens"] - reply["usage"]["prompt_tokens"]
    )
    for frame in chain.frames(**body, stream_options={"include_usage": True}):
        openai.types.chat.ChatCompletionChunk.model_validate(frame)
    completion = openai.types.Completion.model_validate(chain.ask(prompt="A", logprobs=1))
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == ("BCDEFGHIJKLMNOPQ", "length")


def test_the_sdks_stream_helper_rebuilds_the_reply(qwen):
    body = {
        "model": MODEL,
        "messages": user("Hi"),
        "n": 3,
        "temperature": 1,
        "seed": -5,
        "max_completion_tokens": 20,
    }
    with qwen.client.chat.completions.stream(**body, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        rebuilt = stream.current_completion_snapshot
    plain = qwen.client.chat.completions.create(**body)
    assert [(c.message.role, c.message.content) for c in rebuilt.choices] == [
        ("assistant", c.message.content) for c in plain.choices
    ]
    assert len({choice.message.content for choice in plain.choices}) == 3
    assert rebuilt.usage.total_tokens == plain.usage.total_tokens


def test_frames_come_in_order(chain):
    *frames, usage = chain.frames(messages=user("Hi"), n=2, stream_options={"include_usage": True})
    choices = [frame["choices"][0] for frame in frames]
    assert [(choice["index"], choice["delta"].get("role")) for choice in choices[:2]] == [
        (0, "assistant"),
        (1, "assistant"),
    ]
    assert not any("role" in choice["delta"] for choice in choices[2:])
    assert sorted(choice["index"] for choice in choices if choice["finish_reason"]) == [0, 1]
    assert all(frame["usage"] is None and frame["id"] == usage["id"] for frame in frames)
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 54)
    for frame in frames[2:]:
        [chunk], [choice] = frame["game"]["chunks"], frame["choices"]
        assert (chunk["text"], chunk["choice"]) == (choice["delta"]["content"], choice["index"])
        assert ("discarded_tokens" in frame["game"]) == bool(choice["finish_reason"])


def test_usage_is_streamed_only_as_asked(chain):
    assert not any("usage" in frame for frame in chain.frames(prompt="A"))
    frames = chain.frames(prompt="A", stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert [frame["usage"]["completion_tokens"] for frame in frames] == [8, 16, 16]


def test_mode_off_streams_tokens_and_has_no_game_field(chain):
    frames = chain.frames(prompt="A", max_tokens=3, game={"mode": "off"})
    assert [(text_of(frame["choices"][0]), "game" in frame) for frame in frames] == [
        (text, False) for text in "BCD"
    ]
    assert "game" not in chain.ask(prompt="A", game={"mode": "off"})


def test_lists_of_prompts_are_indexed_by_prompt_then_sample(chain):
    for prompt in (["A", "XM"], [[BYTES["A"]], [BYTES["X"], BYTES["M"]]]):
        reply = chain.client.completions.create(model=MODEL, prompt=prompt, n=2, max_tokens=2)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(
            enumerate(["BC", "BC", "NO", "NO"])
        )
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 8)


@pytest.mark.parametrize("seed", range(25))
def test_a_stream_says_what_the_plain_reply_says(qwen, seed):
    rng = random.Random(seed)
    game = {
        "mode": rng.choice(["detect", "edit", "steer", "resample"]),
        "chunk_size": rng.randint(1, 9),
        "trace": True,
    }
    body = {
        "prompt": ["a document", "another"],
        "n": 2,
        "max_tokens": rng.randint(0, 30),
        "temperature": rng.choice([0, 1]),
    }
    body |= {
        "seed": seed,
        "stop": ["e", "\ufffd\ufffd\ufffd"],
        "logprobs": 1,
        "echo": rng.random() < 0.5,
        "game": game,
    }
    reply, frames = qwen.ask(**body), qwen.frames(**body)
    for choice in reply["choices"]:
        own = [frame["choices"][0] for frame in frames if frame["choices"][0]["index"] == choice["index"]]
        assert "".join(map(text_of, own)) == choice["text"]
        assert {
            key: [x for part in own for x in part["logprobs"][key]] for key in choice["logprobs"]
        } == choice["logprobs"]
    chunks = [chunk for frame in frames for chunk in frame["game"]["chunks"]]
    assert sorted(chunks, key=lambda chunk: chunk["choice"]) == reply["game"]["chunks"]
    assert (
        sum(frame["game"].get("discarded_tokens", 0) for frame in frames) == reply["game"]["discarded_tokens"]
    )


def test_echo_scores_a_prompt_as_lm_eval_expects(chain):
    prompt = [BYTES[letter] for letter in "ABQYZ"]
    logprobs = chain.choice(prompt=[prompt], echo=True, logprobs=1, max_tokens=1, temperature=0)["logprobs"]
    assert logprobs["tokens"] == [*"ABQYZ", "<|im_end|>"]
    assert logprobs["token_logprobs"][0] is None and logprobs["top_logprobs"][0] is None
    pairs = zip(logprobs["token_logprobs"][1:], logprobs["top_logprobs"][1:], strict=True)
    assert [chosen == max(top.values()) for chosen, top in pairs] == [True, False, False, True, True]


def test_offsets_count_code_points(chain):
    choice = chain.choice(prompt="é🌍 isA", echo=True, logprobs=0, max_tokens=2)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("é🌍 isABC", [0, 1, 1, 1, 1, 2, 5, 6, 7])
    assert choice["logprobs"]["tokens"][1] == "bytes:\\xf0"
    assert chain.choice(prompt="AB", echo=True, max_tokens=0)["text"] == "AB"


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_penalties_apply_to_the_models_own_logprobs(qwen, penalty):
    tokens = [BYTES[letter] for letter in "abc"]
    body = {"prompt": [tokens[0]], "logit_bias": dict.fromkeys(tokens, 100), "game": {"mode": "off"}}
    text = qwen.choice(**body, max_tokens=12, **{penalty: 2})["text"]
    for at, letter in enumerate(text):
        prompts = [[tokens[0], *(BYTES[c] for c in text[:at] + last)] for last in "abc"]
        scored = qwen.ask(prompt=prompts, echo=True, logprobs=0, max_tokens=0)["choices"]
        counts = [text[:at].count(c) if penalty == "frequency_penalty" else c in text[:at] for c in "abc"]
        values = [
            choice["logprobs"]["token_logprobs"][-1] - 2 * count
            for choice, count in zip(scored, counts, strict=True)
        ]
        assert letter == "abc"[values.index(max(values))]
    assert text != qwen.choice(**body, max_tokens=12)["text"]


def test_sampling_follows_the_reported_probabilities(qwen):
    reply = qwen.ask(prompt="x", n=128, max_tokens=1, temperature=1, top_k=2, seed=3, logprobs=2)
    (first, a), (_, b) = reply["choices"][0]["logprobs"]["top_logprobs"][0].items()
    drawn = sum(choice["logprobs"]["tokens"] == [first] for choice in reply["choices"])
    assert drawn == pytest.approx(128 / (1 + math.exp(b - a)), abs=18)


def test_no_temperature_is_greedy_and_no_seed_is_random(qwen):
    def text(**body):
        return qwen.ask(prompt="x", ignore_eos=True, **body)["choices"][0]["text"]

    assert text() == text(temperature=0) == text(temperature=1, top_p=0) == text(temperature=1, top_k=1)
    assert text(game={"mode": "resample"}) == text(game={"mode": "resample"}) != text()
    assert text(temperature=1) != text(temperature=1)


def test_rejected_text_is_sent_only_on_request(qwen):
    body = {"prompt": "a document", "ignore_eos": True, "max_tokens": 20}
    game = {"mode": "resample", "max_attempts": 3, "flag_below": 0.6}
    reply = qwen.ask(**body, game=game)
    assert [(chunk["index"], chunk["attempts"], "tries" in chunk) for chunk in reply["game"]["chunks"]] == [
        (i, 3, False) for i in range(3)
    ]
    assert (reply["usage"]["completion_tokens"], reply["game"]["discarded_tokens"]) == (20, 40)
    for chunk in qwen.ask(**body, game=game | {"trace": True})["game"]["chunks"]:
        best = max(chunk["tries"], key=lambda attempt: attempt["raw_score"])
        assert [attempt for attempt in chunk["tries"] if attempt["kept"]] == [best]
        assert (best["text"], best["raw_score"], chunk["flagged"]) == (
            chunk["text"],
            chunk["score"],
            chunk["score"] < 0.6,
        )


def test_on_flag_stop_withholds_the_flagged_chunk(qwen):
    body, game = (
        {"prompt": "a document", "ignore_eos": True, "max_tokens": 40},
        {"mode": "detect", "chunk_size": 2},
    )
    chunks = qwen.ask(**body, game=game)["game"]["chunks"]
    worst = min(chunks, key=lambda chunk: chunk["score"])
    assert worst["index"] > 0
    choice = qwen.choice(**body, game=game | {"on_flag": "stop", "flag_below": worst["score"] + 1e-6})
    assert choice["text"] == "".join(chunk["text"] for chunk in chunks[: worst["index"]])
    assert (choice["finish_reason"], choice["game"]["discarded_tokens"]) == ("content_filter", 2)
    assert choice["usage"]["completion_tokens"] == 2 * worst["index"]


def test_cached_tokens_are_reported(qwen):
    document = "A document that no other test sends. "
    replies = [qwen.ask(prompt=document + question, max_tokens=1) for question in ("Who?", "How?")]
    assert (
        replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"]
        == replies[1]["usage"]["prompt_tokens"] - 4
    )


def test_neutral_and_unknown_fields_are_accepted(chain):
    nulls = dict.fromkeys(
        ["model", "stop", "seed", "logprobs", "temperature", "n", "tools", "game", "stream_options", "eta"]
    )
    neutral = {
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
        "stop": [],
        "top_k": -1,
        "best_of": 1,
    }
    unknown = {"user": "u", "store": True, "metadata": {"a": 1}, "game": {"sources": False, "eta": None}}
    for extra in (nulls, neutral, unknown):
        assert (
            chain.choice(messages=user("x"), max_tokens=9, max_completion_tokens=2, **extra)["text"] == "AB"
        )


BAD_FIELDS = {
    "temperature": [-0.1, 2.1, "hot"],
    "top_p": [1.5],
    "top_k": [-2],
    "min_p": [2],
    "n": [0, 129, 1.5],
    "best_of": [2],
    "max_tokens": [-1],
    "min_tokens": [5000],
    "seed": [2**63],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "repetition_penalty": [0],
    "logit_bias": [{"1": 101}, {"word": 1}, {"265": 1}, {"-1": 1}],
    "stop": ["", [1], ["x"] * 65],
    "stop_token_ids": [[265]],
    "stream": ["yes"],
    "stream_options": [{"include_usage": True}],
    "tools": [[{"type": "function", "function": {"name": "f"}}]],
    "tool_choice": ["required"],
    "response_format": [{"type": "json_object"}],
    "suffix": ["x"],
    "eta": [1],
    "chunk_size": [4],
    "game": ["edit"],
    "game.etaa": [1],
    "game.mode": ["loud"],
    "game.eta": [-1, 11, 1e300],
    "game.lambda": [1.1],
    "game.flag_below": [-1],
    "game.epsilon": [-1],
    "game.chunk_size": [0, 257],
    "game.max_attempts": [0, 17],
    "game.cue": ["not the end"],
    "game.sources": ["yes"],
    "game.documents": [[{"start": 0, "end": 1}]],
}
BAD_BODIES = [
    (param, base | ({"game": {param[5:]: value}} if param.startswith("game.") else {param: value}))
    for base in ({"prompt": "A"}, {"messages": user("A")})
    for param, values in BAD_FIELDS.items()
    for value in values
] + [
    *(
        ("prompt", {"prompt": prompt})
        for prompt in ("", None, [], [[]], [265], [-1], ["a", 1], ["a", ""], ["a"] * 2049)
    ),
    ("prompt", {}),
    ("logprobs", {"prompt": "A", "logprobs": 21}),
    ("logprobs", {"prompt": "A", "logprobs": True}),
    ("game.on_flag", {"prompt": "A", "game": {"mode": "off", "on_flag": "stop"}}),
    ("top_logprobs", {"messages": user("A"), "top_logprobs": 2}),
    ("top_logprobs", {"messages": user("A"), "logprobs": True, "top_logprobs": 21}),
    ("messages", {"messages": []}),
    ("messages[0].role", {"messages": [{"role": "robot", "content": "x"}]}),
    ("messages[0].content", {"messages": user(None)}),
    ("messages[0].content", {"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}),
    ("messages[0].tool_calls", {"messages": [{"role": "assistant", "tool_calls": [{}]}]}),
]


@pytest.mark.parametrize(("param", "body"), BAD_BODIES, ids=[param for param, _ in BAD_BODIES])
def test_bad_input_is_a_400_that_names_the_field(chain, param, body):
    response = chain.post(**{"stream": param != "stream_options"} | body)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert error["message"].startswith(param) and "code" in error


def test_every_failure_has_openais_shape(chain):
    for content in (b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 10_000):
        response = chain.http.post("/v1/completions", content=content)
        assert response.status_code == 400 and "JSON" in response.json()["error"]["message"]
    too_large = chain.post(prompt="x" * (16 << 20))
    for response, status in [
        (chain.http.get("/v2"), 404),
        (chain.http.get("/v1/completions"), 405),
        (chain.http.get("/v1/models/%ff"), 400),
        (too_large, 413),
    ]:
        assert (response.status_code, list(response.json()["error"])) == (
            status,
            ["message", "type", "param", "code"],
        )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_may_have_a_byte_order_mark(chain, encoding):
    response = chain.http.post("/v1/completions", content=json.dumps({"prompt": "X"}).encode(encoding))
    assert response.json()["choices"][0]["text"] == "YZ"
