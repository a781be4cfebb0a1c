"""Checkpoints, configs and the Hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from harness import MODELS, copy_model, edit_json, fails, succeeds
from safetensors.numpy import load_file, save_file


def flags(model):
    body = json.dumps({"echo": True, "logprobs": 0})
    return [
        "generate",
        "--model",
        model,
        "--mode",
        "off",
        "--raw",
        "--json",
        "--max-tokens",
        1,
        "--body",
        body,
        "word " * 14,
    ]


def logprobs(model, *more, **kwargs):
    return json.loads(succeeds(*flags(model), *more, **kwargs))["choices"][0]["logprobs"]["token_logprobs"]


def rewrite(model, change):
    tensors = load_file(model / "model.safetensors")
    change(tensors)
    save_file(tensors, model / "model.safetensors")


def test_tied_embeddings_load_with_or_without_a_head(tmp_path):
    model = copy_model("llama2", tmp_path)
    rewrite(
        model, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].copy()})
    )
    expected = logprobs(model)
    edit_json(model / "config.json", tie_word_embeddings=True)
    assert logprobs(model) == expected
    rewrite(model, lambda tensors: tensors.pop("lm_head.weight"))
    assert logprobs(model) == expected
    edit_json(model / "config.json", tie_word_embeddings=False)
    assert "lm_head.weight" in fails(*flags(model))


def test_both_spellings_of_rope_settings_agree(tmp_path):
    model = copy_model("llama3", tmp_path)
    expected, rope = logprobs(model), json.loads((model / "config.json").read_text())["rope_parameters"]
    edit_json(model / "config.json", rope_theta=10_000)
    assert logprobs(model) == expected, "the nested value wins"
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    for names in (["type"], ["rope_type"], ["type", "rope_type"]):
        edit_json(
            model / "config.json",
            rope_parameters=...,
            rope_theta=theta,
            rope_scaling=rope | dict.fromkeys(names, kind),
        )
        assert logprobs(model) == expected
    edit_json(model / "config.json", rope_theta=10_000)
    assert logprobs(model) != expected


def test_qwens_window_is_off_unless_used(tmp_path):
    model = copy_model("qwen2", tmp_path, layer_types=...)
    windowed = logprobs(model)
    assert windowed == logprobs(MODELS / "qwen2")
    edit_json(model / "config.json", use_sliding_window=False)
    full = logprobs(model)
    assert full[:20] == windowed[:20] and full[20] != windowed[20]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "gemma"}, 'model_type "gemma"'),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        (
            {"rope_parameters": {"rope_type": "yarn", "factor": 16, "mscale": 1, "mscale_all_dim": 1}},
            '"yarn"',
        ),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling: rope_type "dynamic"'),
        ({"rope_scaling": {"type": "linear", "factor": 2, "mscale": 2}}, "mscale"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "positive"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"vocab_size": ...}, "vocab_size is missing"),
        ({"intermediate_size": 48}, "gate_proj.weight has shape [44, 32]"),
    ],
)
def test_a_config_value_that_is_not_implemented_is_refused_by_name(tmp_path, config, words):
    assert words in fails(*flags(copy_model("llama2", tmp_path, **config)))


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
)
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_cut_off_file_is_named(tmp_path, name, kept):
    path = copy_model("llama2", tmp_path) / name
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert str(path) in fails(*flags(path.parent))


def test_a_nan_weight_is_named(tmp_path):
    model = copy_model("llama2", tmp_path)
    rewrite(model, lambda tensors: tensors["lm_head.weight"].put(77, np.nan))
    assert "lm_head.weight holds a NaN" in fails(*flags(model))


def test_logits_that_overflow_are_an_error(tmp_path):
    model = copy_model("llama-biases", tmp_path)
    rewrite(model, lambda tensors: tensors["model.norm.weight"].fill(3e38))
    assert "not finite" in fails(*flags(model))


def test_files_saved_on_windows_load(tmp_path):
    model = copy_model("llama3", tmp_path)
    for path in [*model.glob("*.json"), model / "chat_template.jinja"]:
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert logprobs(model) == logprobs(MODELS / "llama3")


def test_random_weights_need_no_weight_files(tmp_path):
    model = copy_model("llama2", tmp_path)
    (model / "model.safetensors").unlink()
    assert "model.safetensors" in fails(*flags(model))
    assert all(-20 < logprob < 0 for logprob in logprobs(model, "--random-weights")[1:])
    (tmp_path / "config.json").write_bytes((model / "config.json").read_bytes())
    assert "tokenizer.json" in fails(*flags(tmp_path))
    assert len(logprobs(tmp_path, "--random-weights")) == 14 + 1


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--device", "cuda"], "no CUDA back end"),
        (["--kv-memory", "1KB"], "--kv-memory"),
        (["--kv-memory", "100KB", "--max-model-len", 1000], "needs"),
        (["--max-model-len", 2000], "1024 positions"),
        (["--threads", 0], "--threads"),
        (["--isa", "mmx"], "portable"),
    ],
)
def test_options_that_cannot_work_are_refused(more, words):
    assert words in fails(*flags(MODELS / "llama2"), *more)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A private repository, org/tiny, on a loopback Hub. Yields its environment and the files asked for."""
    asked = []
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = MODELS / "llama3" / self.path.rsplit("/", 1)[1]
            asked.append(path.name)
            data = path.read_bytes() if path.exists() else b""
            allowed = self.headers["Authorization"] == "Bearer hf_test" and self.path.startswith(
                "/org/tiny/resolve/"
            )
            self.send_response(401 if not allowed else 200 if data else 404)
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            data = self.do_HEAD()
            self.wfile.write(data[: len(data) // 2] if (tmp_path / f"cut-{asked[-1]}").exists() else data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"

        yield (
            {"HF_HOME": str(tmp_path), "HF_ENDPOINT": endpoint, "HF_TOKEN": "hf_test", "HF_HUB_OFFLINE": "0"},
            asked,
        )
        server.shutdown()


def test_only_the_shards_in_the_index_are_downloaded_and_only_once(hub, tmp_path):
    env, asked = hub
    expected = logprobs(MODELS / "llama3")
    assert logprobs("org/tiny", env=env) == expected
    downloaded = sorted(path.name for path in tmp_path.glob("hub/*/snapshots/*/*.safetensors"))
    assert downloaded == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    asked.clear()
    assert (
        logprobs("org/tiny", env=env)
        == logprobs("org/tiny", env=env | {"HF_HUB_OFFLINE": "true"})
        == expected
    )
    assert asked == []


def test_a_download_that_is_cut_off_is_named_and_never_taken_for_whole(hub, tmp_path):
    env, _ = hub
    (cut := tmp_path / "cut-model-00002-of-00002.safetensors").touch()
    assert "model-00002-of-00002.safetensors" in fails(*flags("org/tiny"), env=env)
    cut.unlink()
    assert logprobs("org/tiny", env=env) == logprobs(MODELS / "llama3")


def test_a_model_that_cannot_be_had_says_why(hub):
    env, asked = hub
    assert "HF_HUB_OFFLINE" in fails(*flags("org/tiny"), env=env | {"HF_HUB_OFFLINE": "1"})
    assert "neither a folder nor a Hub id" in fails(*flags("./missing"), env=env)
    assert asked == []
    assert "HF_TOKEN" in fails(*flags("org/tiny"), env=env | {"HF_TOKEN": "wrong"})
