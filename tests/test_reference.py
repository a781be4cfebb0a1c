"""The default model: against the method's PyTorch reference, and with its built-in profile."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import FIXTURES, Server, succeeds, user

VECTORS = [json.loads(line) for line in (FIXTURES / "vectors-360m.jsonl").read_text().splitlines()]


def test_every_vector_comes_back_in_f32(tmp_path):
    def ask(vector):
        return server.ask(**vector["request"] | {"game": vector["request"]["game"] | {"trace": True}})

    succeeds("profile", "import", FIXTURES / "starter-360m.json", "--out", tmp_path / "profile.json")
    with Server("--weights", "f32", "--profile", tmp_path / "profile.json") as server:
        replies = list(ThreadPoolExecutor(8).map(ask, VECTORS))
    assert len(replies) == 24
    for vector, reply in zip(VECTORS, replies, strict=True):
        assert reply["usage"]["prompt_tokens"] == vector["prompt_tokens"]
        assert reply["choices"][0]["message"]["content"] == vector["text"]
        for chunk, expected in zip(reply["game"]["chunks"], vector["chunks"], strict=True):
            assert (chunk["token_ids"], chunk["attempts"]) == (
                expected["token_ids"],
                len(expected["raw_scores"]),
            )
            scores = [chunk["score"], *(attempt["raw_score"] for attempt in chunk["tries"])]
            assert scores == pytest.approx([expected["score"], *expected["raw_scores"]], abs=0.002)


@pytest.mark.parametrize("flags", [[], ["--weights", "int8"]])
def test_the_sdk_streams_scored_chunks(flags):
    with Server(*flags) as server:
        stream = server.client.chat.completions.create(
            model="HuggingFaceTB/SmolLM2-360M-Instruct",
            messages=user("Document: The tower at Harrow Point is 41 metres tall.\n\nHow tall is the tower?"),
            stream=True,
            max_tokens=40,
            extra_body={"game": {"eta": 0.5, "lambda": 0.9, "epsilon": 1e-3, "chunk_size": 4}},
        )
        chunks = [chunk for frame in stream for chunk in getattr(frame, "game", {"chunks": []})["chunks"]]
    assert "41 met" in "".join(chunk["text"] for chunk in chunks)
    assert all(len(chunk["token_ids"]) == 4 for chunk in chunks[:-1])
    assert all(0 < chunk["score"] < 1 for chunk in chunks)
    assert any(chunk["attempts"] == 2 for chunk in chunks)


def test_the_built_in_profile_steers_and_scores_the_whole_answer():
    with Server() as server:
        question = "Document: The tower at Harrow Point is 41 metres tall.\n\nHow tall is the tower?"
        steered, plain = (
            server.ask(messages=user(question), max_tokens=40, logprobs=True, game=game)
            for game in ({}, {"mode": "off"})
        )
    assert "41 met" in steered["choices"][0]["message"]["content"]
    assert steered["choices"][0]["logprobs"] != plain["choices"][0]["logprobs"]
    [answer] = steered["game"]["answers"]
    assert 0.5 < answer["score"] < 1 and "warnings" not in steered["game"]
