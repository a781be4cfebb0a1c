"""Checks and measures the CUDA build on a GPU, from the programs that scripts/build-cuda made.

It needs no Rust. `sanitizer` needs compute-sanitizer, and `peers` and `real` need torch and transformers.
A failed check ends the run. Results are appended to --out, and a second run skips those that are there.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from serving import PORT, ROOT, Cases, Result, load, post, prompt, record, rows, score_differences, serving

GROUPS = ["tests", "sanitizer", "agreement", "targets", "peers", "real", "wide"]
FIXTURES = ROOT / "tests" / "fixtures"
SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
SIZES += ["num_key_value_heads", "vocab_size", "max_position_embeddings"]
SHAPES: dict[str, tuple[list[int], Result]] = {
    "Llama-2-7B": ([4096, 11008, 32, 32, 32, 32000, 4096], {"model_type": "llama"}),
    "Llama-3-8B": ([4096, 14336, 32, 32, 8, 128256, 8192], {"model_type": "llama", "rope_theta": 5e5}),
    "Phi-3-mini": ([3072, 8192, 32, 32, 32, 32064, 4096], {"model_type": "phi3", "sliding_window": 2047}),
}
# What bf16 rounding explains. docs/cuda.md says where these come from.
MAX_LOGPROB_ERROR, MAX_SCORE_ERROR = 0.35, 0.04

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("groups", nargs="+", choices=["all", *GROUPS])
parser.add_argument("--bin", type=Path, required=True, help="the folder that scripts/build-cuda filled")
parser.add_argument("--out", type=Path)
parser.add_argument("--small", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="its Hub id or folder")
parser.add_argument("--large", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="its Hub id or folder")
parser.add_argument("--profile", help="for --large, if the binary has none built in")
parser.add_argument(
    "--peer-profile", help="for the peer's loop: one of --large that reads lookback ratios only"
)
parser.add_argument("--qa", type=Path, help="for `real`: gzipped JSONL of context and question")
parser.add_argument("--summaries", type=Path, help="for `real`: gzipped JSONL of context")
parser.add_argument("--smoke", action="store_true", help="tiny shapes and loads, to try this script itself")
args = parser.parse_args()
args.groups = GROUPS if "all" in args.groups else args.groups
if "real" in args.groups and not (args.qa and args.summaries):
    parser.error("`real` needs --qa and --summaries")
BIN = args.bin.resolve()
GAME = BIN / "game"
SCRATCH = tempfile.TemporaryDirectory()
PROMPT, ANSWER = (24, 6) if args.smoke else (512, 128)


def size(full: int, smoke: int = 2) -> int:
    return smoke if args.smoke else full


def server(model: object, *flags: object, device: str = "cuda") -> list[str]:
    flags += ("--kv-memory", "64MiB") if args.smoke else ()
    return list(map(str, [GAME, "serve", "--model", model, "--port", PORT, "--device", device, *flags]))


def passes(*command: object) -> Result:
    # The tests find their fixtures from a crate's folder.
    done = subprocess.run(list(map(str, command)), cwd=ROOT / "crates" / "game-model", stdout=subprocess.PIPE)
    output = done.stdout.decode()
    if done.returncode != 0 or "running 0 tests" in output:
        sys.exit(f"{output}\nfailed: {' '.join(map(str, command))}")
    return {"passed": output.strip().splitlines()[-1]}


KERNEL_TESTS = [BIN / "test-cuda", "--test-threads=1"]
MODEL_TESTS = [BIN / "test-transformers", "--test-threads=1", "cuda::"]
GRADIENT_TESTS = [BIN / "test-gradient", "--test-threads=1", "cuda::"]


def tests() -> Cases:
    yield "kernel tests", partial(passes, *KERNEL_TESTS)
    yield "model tests", partial(passes, *MODEL_TESTS)
    yield "gradient tests", partial(passes, *GRADIENT_TESTS)


def sanitizer() -> Cases:
    for tool in ["memcheck", "racecheck", "synccheck", "initcheck"]:
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        yield f"{tool}, kernel tests", partial(passes, *command, *KERNEL_TESTS)
        yield f"{tool}, model tests", partial(passes, *command, *MODEL_TESTS)
        yield f"{tool}, gradient tests", partial(passes, *command, *GRADIENT_TESTS)


def lens_profile(model: Path, heads: int) -> Path:
    """A profile whose detector reads every head, for a model that has none."""
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    lens = {"weights": [(-1) ** head for head in range(heads)], "intercept": 0, "threshold": 0.5}
    (folder / "lens.json").write_text(json.dumps(lens))
    command = [
        GAME,
        "profile",
        "import",
        folder / "lens.json",
        "--model",
        model,
        "--out",
        folder / "out.json",
    ]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return folder / "out.json"


def compare_devices() -> Result:
    """bf16 on the GPU against f32 on the CPU, up to where each pair of answers parts."""
    lines = (FIXTURES / "vectors-360m.jsonl").read_text().splitlines()
    bodies = [json.loads(line)["request"] | {"logprobs": True, "top_logprobs": 5} for line in lines]
    model, profile = args.small, Path(SCRATCH.name) / "starter.json"
    if args.smoke:
        model = FIXTURES / "models" / "chain"
        profile = lens_profile(model, 8)
        bodies = [body | {"messages": [{"role": "user", "content": "A"}]} for body in bodies[:2]]
    else:
        # The profile that the vectors' settings were written for.
        command = [
            GAME,
            "profile",
            "import",
            FIXTURES / "starter-360m.json",
            "--model",
            model,
            "--out",
            profile,
        ]
        subprocess.run(command, check=True, capture_output=True)

    def answers(device: str, weights: str) -> list[Result]:
        command = server(model, "--weights", weights, "--profile", profile, device=device)
        with serving(command), ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda body: json.load(post(body)), bodies))

    logprobs, scores, chunks = [], [], 0
    for gpu, cpu in zip(answers("cuda", "bf16"), answers("cpu", "f32"), strict=True):
        pair = [reply["game"]["chunks"] for reply in (gpu, cpu)]
        same = score_differences(*pair)
        scores += same
        chunks += len(pair[1])
        count = sum(len(chunk["token_ids"]) for chunk in pair[1][: len(same)])
        # Which of two nearly tied attempts is kept may differ, and their log-probabilities with it.
        if all(chunk["attempts"] == 1 for side in pair for chunk in side[: len(same)]):
            tokens = [reply["choices"][0]["logprobs"]["content"][:count] for reply in (gpu, cpu)]
            for a, b in zip(*tokens, strict=True):
                ranks = zip(a["top_logprobs"], b["top_logprobs"], strict=True)
                logprobs += [abs(x["logprob"] - y["logprob"]) for x, y in ranks]
    if not logprobs or len(scores) < chunks / 2:
        sys.exit(f"only {len(scores)} of {chunks} chunks have the CPU's tokens")
    result = {
        "chunks": chunks,
        "chunks_compared": len(scores),
        "largest_score_error": max(scores),
        "mean_score_error": statistics.mean(scores),
        "logprobs_compared": len(logprobs),
        "largest_logprob_error": max(logprobs),
    }
    if max(logprobs) > MAX_LOGPROB_ERROR or max(scores) > MAX_SCORE_ERROR:
        sys.exit(f"the GPU and the CPU disagree: {result}")
    return result


def agreement() -> Cases:
    yield "SmolLM2-360M against the CPU", compare_devices
    yield "the judge against the CPU", partial(passes, BIN / "test-transformers", "the_judge")


def shape(name: str) -> tuple[Path, int]:
    """A folder with the shape's config, and its number of heads in all."""
    sizes, rest = SHAPES[name]
    sizes = [128, 96, 2, 2, 2, 300, 256] if args.smoke else sizes
    folder = Path(SCRATCH.name) / name
    folder.mkdir(exist_ok=True)
    config = dict(zip(SIZES, sizes, strict=True)) | {
        "rms_norm_eps": 1e-5,
        "pad_token_id": 0,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config | rest))
    return folder, sizes[2] * sizes[3]


def on_shape(name: str, measure: Callable[[], Result]) -> Result:
    model, heads = shape(name)
    # Random weights repeat themselves, which would flatter drafts.
    flags = [
        "--random-weights",
        "--draft",
        "off",
        "--mode",
        "detect",
        "--profile",
        lens_profile(model, heads),
    ]
    with serving(server(model, *flags)) as result:
        result |= measure()
    return result


# No prompt is sent twice, so that the prefix cache has none.
sent = 0


def synthetic(clients: int, requests: int, answer: int, body: Result, tokens: int = PROMPT) -> Result:
    global sent
    sent += requests
    flags = ["--concurrency", clients, "--requests", requests, "--skip", sent - requests]
    return load(GAME, *flags, "--prompt-tokens", tokens, "--max-tokens", answer, "--body", json.dumps(body))


def decode_rate(clients: int, body: Result) -> float:
    """Tokens a second after the first: a run that stops at the first token is subtracted."""
    requests = max(clients, size(4))
    whole, first = (synthetic(clients, requests, answer, body) for answer in (ANSWER, 1))
    return float((whole["output_tokens"] - first["output_tokens"]) / (whole["seconds"] - first["seconds"]))


def rates(bodies: dict[str, Result]) -> Result:
    """The median of three rounds that take the bodies in turn, after one that captures the graphs."""
    result: Result = {}
    for clients in (1, size(64)):
        rounds = [[decode_rate(clients, body) for body in bodies.values()] for _ in range(size(4))]
        for name, values in zip(bodies, zip(*rounds[1:], strict=True), strict=True):
            result[f"decode_tokens_per_second, {clients} streams, {name}"] = statistics.median(values)
    return result | {"first_token_ms": synthetic(1, size(32), 1, {})["time_to_first_token_ms"]}


def targets() -> Cases:
    modes = {mode: {"game": {"mode": mode}} for mode in ("detect", "off")}
    yield "Llama-2-7B", partial(on_shape, "Llama-2-7B", partial(rates, modes))


def peer(*flags: object) -> Result:
    command = [sys.executable, ROOT / "scripts" / "peer.py", *flags]
    return dict(json.loads(subprocess.check_output(list(map(str, command))).splitlines()[-1]))


def peers() -> Cases:
    for name in ("Llama-2-7B", "Phi-3-mini"):
        flags = ["--model", shape(name)[0], "--prompt-tokens", PROMPT, "--max-tokens", ANSWER]
        yield f"{name}, compiled transformers", partial(peer, "compiled", *flags)


def real() -> Cases:
    count, answer = size(32), size(72, 8)
    pairs = zip(rows(args.qa), rows(args.summaries), strict=False)
    texts = [prompt(row) for pair in pairs for row in pair][:count]
    path = Path(SCRATCH.name) / "prompts.jsonl"
    path.write_text("".join(json.dumps({"messages": [{"role": "user", "content": t}]}) + "\n" for t in texts))

    def ours() -> Result:
        with serving(server(args.large, *(["--profile", args.profile] if args.profile else []))) as result:
            result |= load(GAME, "--input", path, "--requests", count, "--max-tokens", answer)
        return result

    flags = ["--model", args.large, "--input", path, "--max-tokens", answer]
    yield "SmolLM2-1.7B, game", ours
    yield "SmolLM2-1.7B, compiled transformers", partial(peer, "compiled", *flags)
    lens = ["--profile", args.peer_profile] if args.peer_profile else []
    yield "SmolLM2-1.7B, the loop on transformers", partial(peer, "loop", *flags, *lens)


def wide() -> Cases:
    rag = partial(synthetic, size(32), size(64), ANSWER, {}, tokens=size(8000, 100))
    yield "Llama-3-8B, long prompts", partial(on_shape, "Llama-3-8B", rag)
    yield "Phi-3-mini", partial(on_shape, "Phi-3-mini", partial(rates, {"detect": {}}))
    plain: Result = {"temperature": 0.8, "seed": 1}
    sampled = {"temperature": plain, "top_p": plain | {"top_p": 0.9}, "top_k": plain | {"top_k": 50}}
    yield "Llama-2-7B, sampling", partial(on_shape, "Llama-2-7B", partial(rates, sampled))


def card() -> Result:
    if not shutil.which("nvidia-smi"):
        return {"card": None}
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    return {"card": subprocess.check_output(query, text=True).strip()}


def main() -> None:
    record(iter([("card", card)]), args.out)
    groups = {cases.__name__: cases for cases in (tests, sanitizer, agreement, targets, peers, real, wide)}
    for group in args.groups:
        label = "smoke test of " if args.smoke else ""
        record(((label + name, measure) for name, measure in groups[group]()), args.out)


if __name__ == "__main__":
    main()
