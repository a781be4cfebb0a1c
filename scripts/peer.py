"""The peers of scripts/gpu.py, on transformers: one greedy stream, in bf16 on a GPU or else in f32.

`compiled` is unguarded, with a static cache and torch.compile. `loop` is the paper's: attention maps,
a detector on lookback ratios, and retries under its edit.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)

Generate = Callable[[list[int], int], list[int]]


def compiled(model: Any, longest: int, ends: set[int]) -> Generate:
    cache = transformers.StaticCache(config=model.config, max_cache_len=longest)

    def step(tokens: Any) -> Any:
        return model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    # Prompts differ in length, so only decoding is compiled, as in transformers' own `generate`.
    decode = torch.compile(step, mode="reduce-overhead", fullgraph=True)

    def generate(prompt: list[int], limit: int) -> list[int]:
        cache.reset()
        last = step(torch.tensor([prompt], device=DEVICE))
        made = [int(last)]
        while len(made) < limit and made[-1] not in ends:
            last = decode(last).clone()
            made.append(int(last))
        return made

    return generate


class Loop:
    """With no profile it reads the maps and never retries, which is its fastest case."""

    def __init__(self, model: Any, profile: Path | None, cue: int, ends: set[int]) -> None:
        shape = (model.config.num_hidden_layers, model.config.num_attention_heads)
        self.model, self.cue, self.ends = model, cue, ends
        self.settings = {"lambda": 0.0, "chunk_size": 8}
        self.weights, self.intercept = torch.zeros(shape, device=DEVICE), 0.0
        if profile:
            found = json.loads(profile.read_text())
            self.settings, detector = found["defaults"], found["detector"]
            if len(detector["weights"]) != self.weights.numel():
                raise SystemExit(f"{profile}: the detector must read lookback ratios only")
            self.weights = torch.tensor(detector["weights"], device=DEVICE).view(shape)
            self.intercept = detector["intercept"]
        self.edit: Any = None
        self.retries = 0
        transformers.AttentionInterface.register("edited", self.attend)

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, *_: Any, scaling: float, **__: Any
    ) -> Any:
        """For one query, which needs no mask."""
        key, value = (each.repeat_interleave(module.num_key_value_groups, 1) for each in (key, value))
        scores = (query @ key.transpose(2, 3)).float() * scaling
        if self.edit is not None:
            positions = torch.arange(1, key.shape[2] + 1, device=DEVICE)
            scores = scores + self.edit[module.layer_idx, :, None, None] / positions
        maps = scores.softmax(-1)
        return (maps.to(value.dtype) @ value).transpose(1, 2), maps

    def attempt(self, cache: Any, last: int, size: int, context: int) -> tuple[list[int], float]:
        tokens, ratios = [last], list[Any]()
        while len(ratios) < size and not (ratios and tokens[-1] in self.ends):
            ids = torch.tensor([tokens[-1:]], device=DEVICE)
            out = self.model(ids, past_key_values=cache, output_attentions=True)
            maps = torch.cat(out.attentions)[:, :, 0]
            on_context, on_generated = maps[..., :context].mean(-1), maps[..., context:].mean(-1)
            ratios.append(on_context / (on_context + on_generated))
            tokens.append(int(out.logits.argmax(-1)))
        logit = (torch.stack(ratios).mean(0) * self.weights).sum() + self.intercept
        return tokens[1:], float(logit.sigmoid())

    def __call__(self, prompt: list[int], limit: int) -> list[int]:
        self.model.set_attn_implementation("sdpa")
        cache = self.model(torch.tensor([prompt[:-1]], device=DEVICE), logits_to_keep=1).past_key_values
        self.model.set_attn_implementation("edited")
        settings, made = self.settings, list[int]()
        while len(made) < limit and not self.ends.intersection(made):
            # A step replaces a layer's tensors, so keeping them keeps the cache as it is now.
            start = [(layer.keys, layer.values) for layer in cache.layers]
            size, self.edit, tries = min(int(settings["chunk_size"]), limit - len(made)), None, []
            while True:
                tokens, score = self.attempt(cache, (made or prompt)[-1], size, len(prompt) - self.cue)
                tries.append((score, tokens, [(layer.keys, layer.values) for layer in cache.layers]))
                if score >= settings["lambda"] or len(tries) >= min(settings["max_attempts"], 4):
                    break
                gradient = tries[0][0] * (1 - tries[0][0]) * self.weights
                direction = gradient.sign() * (gradient.abs() >= settings["epsilon"])
                self.edit = settings["eta"] * (len(tries) + 1) / 2 * direction
                self.retries += 1
                restore(cache, start)
            _, tokens, kept = max(tries, key=lambda attempt: attempt[0])
            restore(cache, kept)
            made += tokens
        return made


def restore(cache: Any, tensors: list[tuple[Any, Any]]) -> None:
    for layer, (keys, values) in zip(cache.layers, tensors, strict=True):
        layer.keys, layer.values = keys, values


def timed(generate: Generate, prompt: list[int], limit: int) -> tuple[float, int]:
    """Each token has been read back, so the GPU is idle at both ends."""
    started = time.perf_counter()
    count = len(generate(prompt, limit))
    return time.perf_counter() - started, count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["compiled", "loop"])
    parser.add_argument("--model", required=True)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--input", type=Path, help="JSONL of messages")
    source.add_argument("--prompt-tokens", type=int, help="random weights and prompts, and no end token")
    parser.add_argument("--max-tokens", type=int, required=True)
    parser.add_argument("--profile", type=Path)
    args = parser.parse_args()

    if args.input:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPE).to(DEVICE)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        chats = [json.loads(line)["messages"] for line in args.input.read_text().splitlines()]
        texts = [tokenizer.apply_chat_template(c, add_generation_prompt=True, tokenize=False) for c in chats]
        prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        cue = len(tokenizer.encode(texts[0].rpartition(chats[0][-1]["content"])[2], add_special_tokens=False))
        ends = {tokenizer.eos_token_id}
    else:
        config = transformers.AutoConfig.from_pretrained(args.model)
        # A window that hides nothing would only keep the step from compiling as one graph.
        if (getattr(config, "sliding_window", None) or 0) >= args.prompt_tokens + args.max_tokens:
            config.sliding_window = None
        with torch.device(DEVICE):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
        prompts, cue, ends = torch.randint(config.vocab_size, (4, args.prompt_tokens)).tolist(), 1, set()

    longest = max(map(len, prompts)) + args.max_tokens
    loop = Loop(model.eval(), args.profile, cue, ends)
    generate = loop if args.kind == "loop" else compiled(model, longest, ends)
    with torch.no_grad():
        for _ in range(3):
            generate(prompts[0], 4)
        loop.retries = 0
        seconds, tokens = map(sum, zip(*(timed(generate, p, args.max_tokens) for p in prompts), strict=True))
        retries, firsts = loop.retries, [timed(generate, prompt, 1)[0] for prompt in prompts]
    result = {
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE,
        "versions": f"torch {torch.__version__}, transformers {transformers.__version__}",
        "requests": len(prompts),
        "seconds": seconds,
        "output_tokens": tokens,
        "output_tokens_per_second": tokens / seconds,
        "decode_tokens_per_second": (tokens - len(prompts)) / (seconds - sum(firsts)),
        "first_token_ms": 1e3 * statistics.median(firsts),
        "retries": retries,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
