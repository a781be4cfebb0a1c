"""Writes tiny checkpoints, and what transformers makes of them, to tests/fixtures.

The results are committed, so the tests need no PyTorch. To write them again:

    pip install torch transformers rouge-score && python scripts/make_fixtures.py
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from rouge_score.rouge_scorer import RougeScorer
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like Llama 2's and Mistral's, it writes its own BOS and refuses some conversations.
INST = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}{{ '[INST] ' + m.content.strip() + ' [/INST]' }}"
    "{% elif m.role == 'assistant' %}{{ ' ' + m.content.strip() + eos_token }}"
    "{% elif m.role == 'system' %}{{ raise_exception('System messages are not allowed') }}"
    "{% endif %}{% endfor %}"
)
CHAT = [
    {"role": "user", "content": " Is the café open? "},
    {"role": "assistant", "content": "It is."},
    {"role": "user", "content": "And the 🌍 shop?\n"},
]
TEMPLATES = {
    "string methods": "{% for m in messages %}{{ m.role.title() }}: {{ m.content.strip().split(' ')[-1] }}"
    "{{ '!' if m.content.startswith((' ', 'x')) }}{{ m.get('name', '') }}|{% endfor %}",
    "block whitespace": "{% for m in messages %}\n    {% if loop.last %}\n  {{ m.content | trim }}\n"
    "    {% endif %}\n{% endfor %}\nend\n",
    "generation blocks": "{% for m in messages %}{%- generation -%} {{ m.content }}{% endgeneration %}\n"
    "{% endfor %}",
    "tojson": "{{ messages | tojson }}{{ {'b': '<&>', 'a': [1, none, true]} | tojson(indent=2) }}"
    "{{ messages[2] | tojson(ensure_ascii=true, sort_keys=true) }}",
    "loop controls": "{% set ns = namespace(n=0) %}{% for m in messages[::-1] %}{% set ns.n = ns.n + 1 %}"
    "{% if m.role == 'assistant' %}{% break %}{% endif %}{% endfor %}{{ ns.n }} {{ tools is none }}",
}

SIZES = {"hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10_000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.2, 1.5],
    "long_factor": [1.5, 4.0, 9.0],
}
# Name: model type, tokenizer, stored type, and what sets it apart.
FAMILIES: dict[str, tuple[str, str, torch.dtype, dict[str, Any]]] = {
    "llama2": ("llama", "pieces", torch.float16, {"num_key_value_heads": 4}),
    "llama3": (
        "llama",
        "bytes",
        torch.bfloat16,
        {"head_dim": 16, "tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
    ),
    "llama-biases": (
        "llama",
        "bytes",
        torch.float32,
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "mistral": ("mistral", "pieces", torch.bfloat16, {"sliding_window": 21}),
    "phi3": ("phi3", "pieces", torch.bfloat16, {"sliding_window": 37, "num_key_value_heads": 4}),
    "phi3-long": (
        "phi3",
        "pieces",
        torch.bfloat16,
        {"original_max_position_embeddings": 48, "rope_parameters": LONG_ROPE},
    ),
    # Qwen's vocabulary is larger than its tokenizer's.
    "qwen2": (
        "qwen2",
        "bytes",
        torch.bfloat16,
        {"vocab_size": 300, "use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", "bytes", torch.bfloat16, {"head_dim": 24, "num_key_value_heads": 1}),
}


def byte_tokenizer() -> Any:
    """Byte-level BPE with ChatML, as in SmolLM2 and Qwen. It adds no BOS."""
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "s"), ("Ġ", "is"), ("Ã", "©")]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHATML)


def piece_tokenizer() -> Any:
    """SentencePiece with byte fallback, as in Llama 2. It adds a BOS."""
    merges = [("▁", "i"), ("▁i", "s"), ("▁", "t"), ("h", "e"), ("▁t", "he")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁isthe"]
    pieces += ["".join(pair) for pair in merges]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=INST
    )


def random_model(model_type: str, tokenizer: Any, settings: dict[str, Any]) -> Any:
    fields = SIZES | {
        "vocab_size": len(tokenizer),
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields | settings))
    # The usual start leaves attention flat, norms at 1 and biases at 0, which would hide faults.
    for name, weight in model.named_parameters():
        weight.normal_(1.0 if "norm" in name else 0.0, 0.25)
    return model


def save(name: str, model: Any, tokenizer: Any, dtype: torch.dtype) -> Path:
    folder = FIXTURES / "models" / name
    model.to(dtype).save_pretrained(folder, max_shard_size="30KB" if name == "llama3" else "1GB")
    tokenizer.save_pretrained(folder)
    write_json(folder / "tokenizer.json", json.loads((folder / "tokenizer.json").read_text()))
    return folder


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n")


def load(folder: Path | str) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def read(model: Any, tokens: list[int], context_len: int) -> dict[str, torch.Tensor]:
    """Logits and lookback ratios for each query after the context."""
    output = model(torch.tensor([tokens]), output_attentions=True)
    weights = torch.cat(output.attentions)[:, :, context_len:].permute(2, 0, 1, 3).double()
    # A key that a window hides has a weight of exactly 0 for every head.
    visible = (weights > 0).any(2, keepdim=True)
    context, generated = (
        weights[..., keys].sum(-1) / visible[..., keys].sum(-1).clamp(min=1)
        for keys in (slice(context_len), slice(context_len, None))
    )
    return {
        "tokens": torch.tensor(tokens),
        "logits": output.logits[0, context_len:].clone(),
        "lookback": (context / (context + generated)).flatten(1).float().contiguous(),
    }


def greedy(model: Any, prompt: list[int], count: int) -> list[int]:
    """With no cache, so that LongRoPE's change of factors reaches every position."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def family(name: str, model_type: str, kind: str, dtype: torch.dtype, settings: dict[str, Any]) -> None:
    tokenizer = byte_tokenizer() if kind == "bytes" else piece_tokenizer()
    folder = save(name, random_model(model_type, tokenizer, settings), tokenizer, dtype)
    model = load(folder)
    tokens = torch.randint(len(tokenizer), (300,)).tolist()
    # The longer one passes position 256, where angles computed in bf16 go wrong.
    for case, length, context_len in [("short", 40, 14), ("long", 300, 292)]:
        save_file(read(model, tokens[:length], context_len), folder / f"expected-{case}.safetensors")
    expected = {
        "prompt": tokens[:35],
        "greedy": greedy(model, tokens[:35], 30),
        "messages": CHAT,
        "chat_tokens": tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"],
    }
    write_json(folder / "expected.json", expected)


def chain() -> None:
    """A model whose next token depends only on the last one, so that tests can dictate its text."""
    tokenizer = byte_tokenizer()
    model = random_model("llama", tokenizer, {"hidden_size": 64, "intermediate_size": 4, "head_dim": 4})
    for name, weight in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight.zero_()
    model.model.norm.weight.fill_(1.0)
    model.lm_head.weight.zero_()
    scripts = [
        "ABCDEFGHIJKLMNOPQRSTUVWXYZ<|im_end|>012345678901",
        "abcdefgh🌍j<|endoftext|>k<|im_end|>",
        "\nA",
    ]
    steps = {
        pair
        for text in scripts
        for ids in [tokenizer.encode(text)]
        for pair in zip(ids, ids[1:], strict=False)
    }
    for token, following in sorted(steps):
        model.lm_head.weight[following] += 2 * model.model.embed_tokens.weight[token]
    save("chain", model, tokenizer, torch.bfloat16)


def real_model() -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = load(name), AutoTokenizer.from_pretrained(name)
    question = "Document: The lighthouse at Harrow Point is 41 metres tall.\n\nHow tall is the lighthouse?"
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected = read(model, prompt + greedy(model, prompt, 10), len(prompt) - 6)
    # Every 97th token and each row's likeliest, since all of them would take megabytes.
    logits = expected["logits"]
    ids = torch.cat([torch.arange(0, logits.shape[1], 97), logits.topk(5).indices.flatten()]).unique()
    save_file(expected | {"ids": ids, "logits": logits[:, ids]}, FIXTURES / "smollm2-135m.safetensors")

    # For scale in docs/performance.md, measured as the decoder's test measures its own.
    rounded = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attn_implementation="eager")
    actual = read(rounded, expected["tokens"].tolist(), len(prompt) - 6)
    shifts = (actual["logits"] - logits)[:, ids]
    errors = [shifts - shifts.mean(1, keepdim=True), actual["lookback"] - expected["lookback"]]
    print("largest errors of transformers in bf16:", [float(error.abs().max()) for error in errors])


def templates() -> None:
    render = byte_tokenizer().apply_chat_template
    cases = [
        {
            "name": name,
            "template": text,
            "messages": CHAT,
            "text": render(CHAT, chat_template=text, tokenize=False),
        }
        for name, text in TEMPLATES.items()
    ]
    write_json(FIXTURES / "templates.json", cases)


def judge() -> None:
    """The default judge's verdicts, and ROUGE, on short and long texts."""
    name = "cross-encoder/nli-deberta-v3-base"
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    short = "The council voted 7 to 4 to close the pool. Dr. Éva Ortiz opposed it, and the café stays open."
    # Long enough that distant positions share embeddings.
    long = short + "".join(f" Lane {i} was painted in {1950 + 3 * i}." for i in range(60))
    claims = [
        "The council voted to close the pool.",
        "Ortiz supported the vote to close the café.",
        "The pool is popular.",
        "Lane 7 was painted in 1971.",
        "The vote was close.",
    ]
    scorer, cases = RougeScorer(["rouge1", "rouge2", "rougeL"]), []
    for document in short, long:
        for claim in claims:
            inputs = tokenizer(document, claim, return_tensors="pt")
            entailment = model(**inputs).logits.softmax(-1)[0, model.config.label2id["entailment"]]
            # rouge-score splits words at letters outside ASCII.
            scores = scorer.score(*(text.replace("é", "e").replace("É", "E") for text in (document, claim)))
            rouge = [score.fmeasure for score in scores.values()]
            cases.append(
                {"document": document, "claim": claim, "entailment": float(entailment), "rouge": rouge}
            )
    write_json(FIXTURES / "judge.json", cases)


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    shutil.rmtree(FIXTURES / "models", ignore_errors=True)
    for name, description in FAMILIES.items():
        family(name, *description)
    chain()
    real_model()
    templates()
    judge()


if __name__ == "__main__":
    main()
