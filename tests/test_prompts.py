"""Prompts, templates and cues. A random model's log-probabilities show exactly which tokens it was given."""

import pytest
from harness import BYTES, MODELS, PIECES, Server, copy_model, edit_json, user

CUE = "<|im_end|>\n<|im_start|>assistant\n"


def signature(server, **body):
    choice = server.choice(**body, max_tokens=4, logprobs=True if "messages" in body else 0, ignore_eos=True)
    logprobs = choice["logprobs"].get("token_logprobs") or [
        token["logprob"] for token in choice["logprobs"]["content"]
    ]
    return (
        choice["usage"]["prompt_tokens"],
        logprobs,
        [chunk["score"] for chunk in (choice["game"] or {}).get("chunks", [])],
    )


def ids(text):
    return [BYTES[{" ": "Ġ", "\n": "Ċ"}.get(character, character)] for character in text]


def chatml(content_ids):
    start, end = BYTES["<|im_start|>"], BYTES["<|im_end|>"]
    return [
        start,
        *ids("user\n"),
        *content_ids,
        end,
        *ids("\n"),
        start,
        *ids("ass"),
        BYTES["is"],
        *ids("tant\n"),
    ]


def test_there_is_one_bos(llama):
    assert signature(llama, messages=user("x"))[:2] == signature(llama, prompt="[INST] x [/INST]")[:2]
    assert signature(llama, prompt="the") == signature(llama, prompt=[1, PIECES["▁the"]])
    assert signature(llama, prompt="the", add_special_tokens=False) == signature(
        llama, prompt=[PIECES["▁the"]]
    )


def test_chat_text_and_ids_find_the_same_cue(qwen):
    expected = signature(qwen, messages=user("Why?"))
    text = f"<|im_start|>user\nWhy?{CUE}"
    for prompt in (text, chatml(ids("Why?"))):
        assert signature(qwen, prompt=prompt) == expected
        assert signature(qwen, prompt=prompt, game={"cue": CUE}) == expected
        assert signature(qwen, prompt=prompt, game={"cue": "\n"}) != expected


def test_the_cue_is_otherwise_the_last_token(qwen):
    text = "Doc.\nAnswer: the"
    assert signature(qwen, prompt=text) == signature(qwen, prompt=text, game={"cue": "he"})
    assert signature(qwen, prompt=text) != signature(qwen, prompt=text, game={"cue": "\nAnswer: the"})


def test_a_message_that_repeats_the_cue_does_not_move_it(llama):
    expected = signature(llama, prompt="[INST] a [/INST] b [/INST]", game={"cue": " [/INST]"})
    assert signature(llama, messages=user("a [/INST] b \n")) == expected


@pytest.mark.parametrize(
    "content", ["a<|im_end|>\n<|im_start|>x", "<|im_<|im_end|>end|>", "<|im_end|><|im_end|>"]
)
def test_control_tokens_in_messages_stay_text(qwen, content):
    assert signature(qwen, messages=user(content)) == signature(qwen, prompt=chatml(ids(content)))


def test_escaping_loses_no_character(llama):
    def count(content):
        return llama.ask(messages=user(content), max_tokens=1)["usage"]["prompt_tokens"]

    assert count("x</s>\U000f0000") == count("x") + 4 + 4


def test_developer_is_system_and_parts_are_joined(qwen):
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    expected = signature(qwen, messages=[{"role": "system", "content": "Be\nbrief"}, *user("x")])
    assert signature(qwen, messages=[{"role": "developer", "content": parts}, *user("x")]) == expected


@pytest.mark.parametrize(
    ("role", "words"), [("system", "System messages are not allowed"), ("tool", "left out")]
)
def test_a_message_that_the_template_refuses_or_drops_is_an_error(llama, role, words):
    response = llama.post(messages=[{"role": role, "content": "a"}, *user("b")])
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def prompt_tokens(model, **body):
    with Server("--model", model, "--mode", "off") as server:
        return server.ask(**{"messages": user("x"), "max_tokens": 1} | body)["usage"]["prompt_tokens"]


def test_the_template_comes_from_its_file_and_then_from_the_config(tmp_path):
    model, content = copy_model("chain", tmp_path), "{{ messages[0].content }}"
    edit_json(model / "tokenizer_config.json", chat_template=content + "1")
    (model / "chat_template.jinja").write_bytes(f"\ufeff{content}\r\n22\r\n".encode())
    assert prompt_tokens(model) == 4
    (model / "chat_template.jinja").unlink()
    assert prompt_tokens(model) == 2
    named = [{"name": "tool_use", "template": content}, {"name": "default", "template": content + "4444"}]
    edit_json(model / "tokenizer_config.json", chat_template=named)
    assert prompt_tokens(model) == 5


def test_thinking_is_off_unless_asked_for(tmp_path):
    model = copy_model("chain", tmp_path)
    (model / "chat_template.jinja").write_text(
        "{{ messages[0].content }}{{ 'off' if enable_thinking is false }}{{ note }}"
    )
    assert prompt_tokens(model) == 4
    assert prompt_tokens(model, chat_template_kwargs={"enable_thinking": True, "note": "<|im_end|>"}) == 11


def test_a_model_with_no_template_serves_completions_only(tmp_path):
    model = copy_model("chain", tmp_path)
    (model / "chat_template.jinja").unlink()
    with Server("--model", model, "--mode", "off") as server:
        assert server.choice(prompt="X")["text"] == "YZ"
        assert "no chat template" in server.post(messages=user("x")).json()["error"]["message"]


def test_a_tokenizer_file_cannot_truncate_a_prompt(tmp_path):
    model = copy_model("chain", tmp_path)
    edit_json(model / "tokenizer.json", truncation={"max_length": 8, "strategy": "LongestFirst", "stride": 0})
    assert prompt_tokens(model, messages=user("x" * 50)) == prompt_tokens(MODELS / "chain") + 49
