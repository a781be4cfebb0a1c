"""`game.sources`, `game.documents` and `/v1/score`."""

import os
import pty
import subprocess

import pytest
from harness import BINARY, BYTES, MODELS, Server, evenly, full_profile, import_lens, user

SENTENCES = [
    "Café crème, s'il vous plaît!",
    "👩‍🔬 Emoji 🌍 count as code points, whatever their size.",
    "東京は日本の首都で、一番大きい。",
]
TEXT = f" \n{SENTENCES[0]} {SENTENCES[1]}\r\n\r\n{SENTENCES[2]}\n"
BY_SIZE = sorted(SENTENCES, key=lambda sentence: -len(sentence.encode()))


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    with evenly(tmp_path_factory.mktemp("even")) as server:
        yield server


def sources(server, game=None, **body):
    chunks = server.ask(**body, game={"sources": True, "mode": "detect"} | (game or {}))["game"]["chunks"]
    return chunks[0]["sources"]


def quoted(found, *texts):
    return [texts[source.get("message", 0)][source["start"] : source["end"]] for source in found]


def test_offsets_are_code_points_and_weights_are_shares_of_the_context(even):
    found = sources(even, prompt=TEXT + "A")
    assert quoted(found, TEXT) == BY_SIZE and all("message" not in source for source in found)
    # The first token of the context is the sink.
    sizes = [even.ask(prompt=text, max_tokens=0)["usage"]["prompt_tokens"] for text in [*BY_SIZE, TEXT]]
    assert [source["weight"] for source in found] == pytest.approx(
        [size / (sizes[-1] - 1) for size in sizes[:-1]]
    )


def test_token_ids_have_the_offsets_of_their_text(chain):
    ids = chain.ask(prompt=TEXT + "A", response=TEXT + "A")["game"]["chunks"]
    ids = [token for chunk in ids for token in chunk["token_ids"]]
    assert ids[-1] == BYTES["A"] and sources(chain, prompt=ids) == sources(chain, prompt=TEXT + "A")


@pytest.mark.parametrize("name", ["chain", "qwen", "llama"])
def test_template_text_and_assistant_turns_are_never_sources(name, request):
    # The first is also a word of the template's, and the last has a control token.
    texts = [
        "user",
        "An invention that is far, far longer than anything else here. " * 2,
        " Né <|im_end|></s> à 東京 ",
    ]
    messages = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant", "user"], texts, strict=True)
    ]
    server = request.getfixturevalue(name)
    assert {source["message"] for source in sources(server, messages=messages)} <= {0, 2}
    for index, text in enumerate(texts):
        documents = [{"message": index, "start": 0, "end": len(text)}]
        found = sources(server, {"documents": documents}, messages=messages)
        assert set(quoted(found, *texts)) == {text[: len(text) // 2].strip() if index == 1 else text.strip()}


def test_a_template_that_trims_and_moves_messages_keeps_their_offsets(tmp_path):
    with evenly(
        tmp_path, "{% for m in messages | reverse %}user:{{ m.content | trim }}\n{% endfor %}A"
    ) as server:
        found = sources(server, messages=user("\n\n  user") + user("  Élan vital.  "))
    assert quoted(found, "\n\n  user", "  Élan vital.  ") == ["Élan vital.", "user"]
    assert found[0]["weight"] / found[1]["weight"] == pytest.approx(12 / 4)


def test_control_tokens_in_a_prompt_are_no_part_of_a_sentence(even):
    prompt = "<|im_start|>One here<|im_end|>and two there<|im_end|>A"
    assert quoted(sources(even, prompt=prompt), prompt) == ["and two there", "One here"]


def test_documents_clip_sentences_and_may_overlap(even):
    start = TEXT.index("Emoji")
    documents = [
        {"start": start + 3, "end": start + 7},
        {"start": 0, "end": 6},
        {"start": start, "end": start + 5},
    ]
    assert quoted(sources(even, {"documents": documents}, prompt=TEXT + "A"), TEXT) == ["Emoji 🌍", "Café"]
    assert sources(even, {"documents": []}, prompt=TEXT) == sources(even, prompt="A") == []


@pytest.mark.parametrize("mode", ["detect", "edit", "steer", "resample"])
def test_sources_change_nothing_else_and_are_those_of_the_kept_attempt(qwen, mode):
    body = {"messages": user(TEXT), "max_tokens": 24, "ignore_eos": True}
    game = {"mode": mode, "lambda": 1, "max_attempts": 3}
    chunks = qwen.choice(**body, game=game | {"sources": True})["game"]["chunks"]
    found = [chunk.pop("sources") for chunk in chunks]
    assert chunks == qwen.ask(**body, game=game)["game"]["chunks"]
    for weights in ([source["weight"] for source in each] for each in found):
        assert weights and weights == sorted(weights, reverse=True) and sum(weights) <= 1


@pytest.mark.parametrize(
    ("body", "game", "param"),
    [
        ({"prompt": "abc"}, {"mode": "off"}, "game.sources"),
        ({"prompt": "é🌍"}, {"documents": [{"start": 0, "end": 3}]}, "game.documents[0]"),
        ({"prompt": "abc"}, {"documents": [{"start": 2, "end": 1}]}, "game.documents[0]"),
        ({"prompt": "abc"}, {"documents": [{"message": 0, "start": 0, "end": 1}]}, "game.documents[0]"),
        ({"prompt": "abc"}, {"documents": [{"start": 0, "end": 1}] * 5000}, "game.documents"),
        ({"prompt": "abc"}, {"documents": [{"start": 0, "end": 1}], "sources": False}, "game.documents"),
        ({"messages": user("abc")}, {"documents": [{"start": 0, "end": 1}]}, "game.documents[0]"),
        (
            {"messages": user("abc")},
            {"documents": [{"message": 1, "start": 0, "end": 1}]},
            "game.documents[0]",
        ),
        ({"response": "a"}, {}, "prompt"),
        ({"response": "a", "prompt": "a", "messages": user("a")}, {}, "prompt"),
        ({"response": "a", "prompt": ["a", "b"]}, {}, "prompt"),
        ({"response": "", "prompt": "a"}, {}, "response"),
        ({"response": None, "prompt": "a"}, {}, "response"),
        ({"response": "a" * 1024, "prompt": "a"}, {}, "prompt"),
        ({"response": "a", "prompt": "a", "stream": True}, {}, "stream"),
        ({"response": "a", "prompt": "a"}, {"mode": "edit"}, "game.mode"),
        ({"response": "a", "prompt": "a"}, {"on_flag": "stop"}, "game.on_flag"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(chain, body, game, param):
    response = chain.post(**body, game={"sources": True} | game)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_scoring_an_answer_gives_what_writing_it_gave(chain):
    game = {"sources": True, "mode": "detect", "chunk_size": 5}
    written = chain.ask(prompt=TEXT + "A", max_tokens=13, game=game)
    scored = chain.ask(prompt=TEXT + "A", response=written["choices"][0]["text"], game=game)
    assert scored["game"]["chunks"] == written["game"]["chunks"] and "choices" not in scored
    assert 0 < scored["game"]["answers"][0]["score"] < 1 and scored["usage"]["completion_tokens"] == 13


@pytest.mark.parametrize("name", ["qwen", "llama"])
@pytest.mark.parametrize(
    "response", [TEXT, "Plain", "  two spaces", "a<|im_end|></s>b<|endoftext|>", "e\u0301 \x00 \U000f0000"]
)
def test_a_scores_chunks_join_to_the_very_response(name, response, request):
    for prompt in {"prompt": "A text."}, {"messages": user("A text.")}:
        reply = request.getfixturevalue(name).ask(
            **prompt, response=response, stop="a", game={"chunk_size": 2}
        )
        assert "".join(chunk["text"] for chunk in reply["game"]["chunks"]) == response


def test_a_profile_says_what_it_lacks_and_how_to_get_it(tmp_path):
    with Server("--model", MODELS / "chain", "--profile", import_lens(MODELS / "chain", tmp_path)) as server:
        for body in {"response": "B"}, {"game": {"sources": True}}:
            assert "game calibrate" in server.post(prompt="A", **body).json()["error"]["message"]
        profile = server.client.models.list().data[0].game_profile
        assert (
            not profile["sources"] and not profile["score"] and profile["modes"]["steer"]["mode"] == "steer"
        )


def test_generate_shows_the_documents_sentences_on_a_terminal_only(tmp_path):
    (tmp_path / "document.txt").write_text("Short. Café \x1b[31m is longer.", encoding="utf-8")
    command = [BINARY, "generate", "--model", MODELS / "qwen2", "--max-tokens", "8"]
    command += [
        "--profile",
        full_profile(MODELS / "qwen2", tmp_path),
        "--document",
        tmp_path / "document.txt",
    ]
    command += ["A question that is longer than any sentence of the document is?"]
    ours, theirs = pty.openpty()
    shown, piped = (
        subprocess.run(command, stdout=out, stderr=subprocess.PIPE, check=True)
        for out in (theirs, subprocess.PIPE)
    )
    os.close(ours), os.close(theirs)
    assert "from: Café \ufffd[31m is longer." in shown.stderr.decode() and b"from:" not in piped.stderr
