import pytest
from harness import MODELS, Server, full_profile


def tiny_server(name):
    @pytest.fixture(scope="session")
    def fixture(tmp_path_factory):
        profile = full_profile(MODELS / name, tmp_path_factory.mktemp(name))
        flags = ["--profile", profile, "--weights", "f32", "--served-model-name", "org/tiny"]
        with Server("--model", MODELS / name, *flags) as server:
            yield server

    return fixture


# Writes "A" to "Z" and ends; "a" to "h", then "🌍j<|endoftext|>k", and ends; digits for ever.
chain = tiny_server("chain")
# Random, with a byte-level tokenizer and ChatML, and more rows than its tokenizer has tokens.
qwen = tiny_server("qwen2")
# Random, with SentencePiece, a BOS and [INST].
llama = tiny_server("llama2")
