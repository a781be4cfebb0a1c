"""Other people's clients, unchanged. The Python SDK is used throughout the other tests."""

import json
import math
import os
import re

import pytest
from harness import MODELS, ROOT, evenly, node, user

# So that none of them reaches for the network.
os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LANGSMITH_TRACING": "false"}
ALPHABET = "BCDEFGHIJKLMNOPQRSTUVWXYZ"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It answers any chat with the alphabet."""
    template, name = (
        "{% for m in messages %}{{ m.content }}\n{% endfor %}A",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
    )
    with evenly(
        tmp_path_factory.mktemp("clients"), template, "--served-model-name", name, "--max-model-len", 1024
    ) as server:
        server.name = name
        yield server


def recipe(server, heading):
    """Runs the code under a heading of the docs, and returns its variables."""
    section = (ROOT / "docs/clients.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    variables = {}
    for code in re.findall(r"```python\n(.*?)```", section, re.DOTALL):
        exec(code.replace("http://127.0.0.1:8000", server.url), variables)
    return variables


def test_openai_python(server, capsys):
    recipe(server, "openai-python")
    assert re.search(r"0\.\d\d 'BCDEFGHI'", capsys.readouterr().out)


def test_openai_node(server):
    result = node("client.js", server.url, server.name)
    assert json.loads(result) == {
        "plain": ALPHABET,
        "streamed": ALPHABET,
        "chunks": ALPHABET,
        "completion": "YZ",
        "refusal": 400,
    }


def test_langchain(server, capsys):
    from langchain_openai import ChatOpenAI, OpenAI

    settings = {"base_url": f"{server.url}/v1", "api_key": "unused", "model": server.name, "temperature": 0}
    chat = ChatOpenAI(**settings, stream_usage=True)
    assert chat.invoke("Hi").content == "".join(piece.content for piece in chat.stream("Hi")) == ALPHABET
    assert OpenAI(**settings).batch(["W", "X"]) == ["XYZ", "YZ"]

    variables = recipe(server, "LangChain")
    assert variables["reply"].response_metadata["finish_reason"] in ("stop", "content_filter")
    chunks = variables["scored"].response_metadata["game"]["chunks"]
    assert "".join(chunk["text"] for chunk in chunks) == ALPHABET and "sources" in chunks[0]
    assert re.search(r"0\.\d\d 'BCDEFGHI'", capsys.readouterr().out)
    strict = variables["llm"].invoke("Hi", extra_body={"game": {"on_flag": "stop", "flag_below": 1}})
    assert (strict.content, strict.response_metadata["finish_reason"]) == ("", "content_filter")


def test_litellm(server):
    import litellm

    assert recipe(server, "LiteLLM")["reply"].choices[0].message.content == ALPHABET
    settings = {"model": f"openai/{server.name}", "api_base": f"{server.url}/v1", "api_key": "unused"}
    stream = litellm.completion(**settings, messages=user("Hi"), stream=True)
    assert "".join(frame.choices[0].delta.content or "" for frame in stream) == ALPHABET
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(**settings, messages=user("0" * 2000))


def test_lm_eval(server):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    url, folder = f"{server.url}/v1/completions", str(MODELS / "chain")
    model = LocalCompletionsAPI(
        base_url=url, model=server.name, tokenizer=folder, batch_size=2, max_length=1024
    )
    pairs = [Instance("loglikelihood", {}, pair, 0) for pair in [("A", "BCD"), ("A", "BXY")]]
    (right, is_greedy), (wrong, is_not) = model.loglikelihood(pairs)
    assert math.exp(right) > 0.9 > 0.01 > math.exp(wrong) and is_greedy and not is_not
    assert model.generate_until(
        [Instance("generate_until", {}, ("A", {"until": ["F"], "max_gen_toks": 20}), 0)]
    ) == ["BCDE"]
