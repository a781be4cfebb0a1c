"""Text output and stopping."""

import pytest
from harness import BYTES, PIECES, Server, copy_model, edit_json, user

# The last rolls back every chunk.
GAMES = [
    {"mode": "off"},
    {"mode": "detect"},
    {"mode": "edit", "lambda": 1, "chunk_size": 3, "max_attempts": 3},
]
in_each_mode = pytest.mark.parametrize("game", GAMES, ids=lambda game: game["mode"])


@in_each_mode
def test_a_character_split_across_chunks_arrives_whole(chain, game):
    # Its bytes are tokens 8 to 11.
    assert chain.choice(prompt="a", game=game)["text"] == "bcdefgh🌍jk"


@in_each_mode
def test_a_character_cut_off_by_the_cap_is_replaced(chain, game):
    choice = chain.choice(prompt="a", max_tokens=9, game=game)
    assert (choice["text"], choice["finish_reason"]) == ("bcdefgh\ufffd", "length")


@pytest.mark.parametrize("seed", range(8))
def test_random_bytes_decode_as_python_decodes_them(llama, seed):
    body = {
        "messages": user("Hi"),
        "max_tokens": 60,
        "temperature": 1.5,
        "top_k": 100,
        "seed": seed,
        "logprobs": True,
    }
    choice = llama.choice(**body, ignore_eos=True, skip_special_tokens=False)
    data = b"".join(bytes(token["bytes"]) for token in choice["logprobs"]["content"])
    assert "\ufffd" in choice["text"] and choice["text"] == data.decode(errors="replace")


def test_a_stray_byte_does_not_change_earlier_text(llama):
    prompt = [1, *(PIECES[f"<0x{byte:02X}>"] for byte in "é".encode())]
    choice = llama.choice(prompt=prompt, echo=True, max_tokens=1, logit_bias={PIECES["<0x80>"]: 100})
    assert choice["text"] == "<s>é\ufffd"


def test_a_prompt_that_ends_inside_a_character_does_not_leak(chain):
    assert chain.choice(prompt=[BYTES["Q"], BYTES["ð"], BYTES["Ł"]], max_tokens=3)["text"] == "\ufffd\ufffdj"


def test_sentencepiece_keeps_the_spaces_that_begin_chunks(llama):
    body = {"max_tokens": 3, "logit_bias": {PIECES["▁is"]: 100}, "game": {"chunk_size": 1}}
    assert llama.choice(prompt="Hello, my name", **body)["text"] == " is is is"
    assert llama.choice(prompt="", **body)["text"] == "is is is"


def test_an_id_that_the_tokenizer_lacks_is_empty(qwen):
    choice = qwen.choice(prompt="x", max_tokens=3, logit_bias={290: 100}, logprobs=1)
    assert (choice["text"], choice["game"]["chunks"][0]["token_ids"]) == ("", [290] * 3)


@in_each_mode
def test_no_part_of_a_stop_string_is_streamed(chain, game):
    stopped = chain.choice(prompt="ABC", stop="GHIJKLMN", game=game)
    assert (stopped["text"], stopped["finish_reason"]) == ("DEF", "stop")
    assert chain.choice(prompt="ABC", stop=["GHIJKLx", "RSx"], game=game)["text"] == "DEFGHIJKLMNOPQRS"
    assert (
        chain.choice(prompt="ABC", stop="GH", include_stop_str_in_output=True, game=game)["text"] == "DEFGH"
    )


def test_a_stop_string_may_end_inside_a_token(qwen):
    assert qwen.choice(prompt="x", logit_bias={BYTES["Ġthe"]: 100}, stop="e t")["text"] == " th"


@in_each_mode
def test_a_stop_inside_a_draft_cuts_text_logprobs_and_usage(chain, game):
    choice = chain.choice(prompt="0123456789" * 3, stop="2", max_tokens=5, logprobs=2, game=game)
    assert (choice["text"], choice["finish_reason"]) == ("01", "stop")
    assert (choice["logprobs"]["tokens"], choice["usage"]["completion_tokens"]) == (["0", "1", "2"], 3)


def test_a_stop_on_the_last_allowed_token_is_a_stop(chain):
    assert chain.choice(prompt="A", stop="D", max_tokens=3)["finish_reason"] == "stop"


def test_stop_token_ids_and_min_tokens(chain):
    assert chain.choice(prompt="A", stop_token_ids=[BYTES["D"]])["text"] == "BC"
    assert chain.choice(prompt="0", stop="2", min_tokens=5)["text"] == "12345678901"
    assert chain.choice(prompt="Y", min_tokens=6)["usage"]["completion_tokens"] > 6


@pytest.mark.parametrize("source", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_every_end_token_stops_unless_ignored(tmp_path, source):
    model = copy_model("chain", tmp_path)
    ends = (
        {"eos_token": "<|endoftext|>"}
        if "tokenizer" in source
        else {"eos_token_id": [7, BYTES["<|endoftext|>"]]}
    )
    edit_json(model / source, **ends)
    with Server("--model", model, "--mode", "off") as server:
        assert [server.choice(prompt=prompt)["text"] for prompt in "jX"] == ["", "YZ"]
        choice = server.choice(prompt="j", ignore_eos=True, max_tokens=200)
    assert (choice["usage"]["completion_tokens"], choice["finish_reason"]) == (200, "length")
