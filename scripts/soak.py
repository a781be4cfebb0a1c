#!/usr/bin/env python3
"""Many clients against one server with too small a KV cache: every reply must be the one it gives alone.

Clients mix modes, streams, hang-ups and stalls. It fails on a wrong or missing reply, on any status but
200, on blocks that are never freed, and on memory that grows. It needs Linux, and httpx.
"""

import argparse
import asyncio
import collections
import json
import random
import re
import time
from typing import Any

import httpx
from serving import PORT, ROOT, URL, Result, memory_mb, serving

FIXTURES = ROOT / "tests" / "fixtures"
MODES = ["off", "detect", "edit", "steer", "resample"]
ACTIONS = {"plain": 45, "stream": 40, "hang up": 12, "stall": 3}
# More than a socket and the server's allowance hold, so that a reader who stalls has it paused.
FLOOD = {
    "prompt": "flood",
    "n": 96,
    "max_tokens": 100,
    "logprobs": 20,
    "ignore_eos": True,
    "game": {"mode": "off"},
}
GAUGES = [
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "game_requests_paused",
]


def random_body(rng: random.Random) -> Result:
    mode = rng.choice(MODES)
    sentences = [f"Fact {rng.randrange(4 ** (index + 1))}." for index in range(rng.randrange(1, 12))]
    game = {
        "mode": mode,
        "lambda": rng.random(),
        "chunk_size": rng.choice([3, 8, 8, 20]),
        "sources": mode != "off",
    }
    sampling = {"temperature": rng.choice([0, 1]), "seed": rng.randrange(99), "n": rng.choice([1, 1, 3])}
    return {"prompt": " ".join(sentences), "max_tokens": rng.randrange(1, 100), "game": game} | sampling


def gist(frames: list[Result]) -> Any:
    """All that a plain reply and a stream have in common, by choice."""
    texts: dict[int, str] = collections.defaultdict(str)
    chunks = collections.defaultdict(list)
    for frame in frames:
        for choice in frame["choices"]:
            texts[choice["index"]] += choice["text"] + (
                f"[{reason}]" if (reason := choice["finish_reason"]) else ""
            )
        for chunk in frame.get("game", {}).get("chunks", []):
            chunks[chunk["choice"]].append(chunk)
    return texts, chunks


async def metrics(http: httpx.AsyncClient) -> dict[str, float]:
    samples = re.findall(r"^([\w:]+)\{.*\} (\S+)$", (await http.get("/metrics")).text, re.MULTILINE)
    return {name: float(value) for name, value in samples}


class Soak:
    def __init__(self, args: argparse.Namespace, cases: list[tuple[Result, Any]]) -> None:
        self.args, self.cases = args, cases
        self.counts: collections.Counter[str] = collections.Counter()
        self.deadline = time.monotonic() + 60 * args.minutes

    async def ask(self, http: httpx.AsyncClient, rng: random.Random, action: str) -> None:
        body, expected = self.cases[0] if action == "flood" else rng.choice(self.cases[1:])
        async with http.stream(
            "POST", "/v1/completions", json=body | {"stream": action != "plain"}
        ) as response:
            assert response.status_code == 200, await response.aread()
            if action == "hang up":
                await asyncio.sleep(rng.choice([0, 0.01, 0.1]))
                return
            if action == "stall":
                await asyncio.sleep(rng.uniform(0.5, 3))
            if action == "flood":
                async with httpx.AsyncClient(base_url=URL, timeout=None) as other:
                    while not (await metrics(other))["game_requests_paused"]:
                        await asyncio.sleep(0.2)
            text = (await response.aread()).decode()
        if action != "plain":
            *events, done, _ = text.split("\n\n")
            assert done == "data: [DONE]", done
        frames = [text] if action == "plain" else [event.removeprefix("data: ") for event in events]
        assert gist([json.loads(frame) for frame in frames]) == expected, body

    async def client(self, index: int) -> None:
        rng, done = random.Random(f"{self.args.seed} {index}"), 0
        async with httpx.AsyncClient(base_url=URL, timeout=600, verify=False) as http:
            while done < self.args.requests or time.monotonic() < self.deadline:
                [action] = rng.choices(list(ACTIONS), list(ACTIONS.values())) if index else ["flood"]
                await self.ask(http, rng, action)
                self.counts[action] += 1
                done += 1 if index else self.args.requests
                # Clients wake on the same beat, so that load comes in bursts.
                if pause := self.args.pause * (1 if index else 4):
                    await asyncio.sleep(pause - time.monotonic() % pause)

    async def run(self, pid: int) -> Result:
        clients = asyncio.gather(*map(self.client, range(self.args.clients)))
        resident = []
        while not (await asyncio.wait([clients], timeout=1))[0]:
            resident.append(memory_mb(pid, "VmRSS"))
        clients.result()
        async with httpx.AsyncClient(base_url=URL) as http, asyncio.timeout(60):
            while any(map((last := await metrics(http)).get, GAUGES)):
                await asyncio.sleep(0.05)
            assert not re.search(r'status="5|finished_reason="error"', (await http.get("/metrics")).text)
        assert last["vllm:num_preemptions_total"] > 0, "the cache was never full"
        quarters = [resident[len(resident) * i // 4 : len(resident) * (i + 1) // 4] for i in range(4)]
        peaks = [round(max(quarter, default=0), 1) for quarter in quarters]
        # The first quarter fills caches and the allocator's pools.
        assert not self.args.minutes or peaks[3] <= 1.1 * peaks[1], f"memory grew: {peaks} MB"
        return {
            "requests": self.counts,
            "preemptions": last["vllm:num_preemptions_total"],
            "mb_by_quarter": peaks,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default=ROOT / "target/release/game")
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--minutes", type=float, default=20, help="with 0, memory is not judged")
    parser.add_argument("--requests", type=int, default=1, help="the least for each client")
    parser.add_argument("--pause", type=float, default=0, help="seconds between bursts")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    command = [str(args.game), "serve", "--port", PORT, "--threads", "1", "--device", "cpu"]
    command += [
        "--model",
        str(FIXTURES / "models/llama2"),
        "--profile",
        str(FIXTURES / "profile-format-3.json"),
    ]
    rng = random.Random(args.seed)
    bodies = [FLOOD, *(random_body(rng) for _ in range(300))]
    with serving([*command, "--draft", "off"]), httpx.Client(base_url=URL, timeout=None) as http:
        cases = [(body, gist([http.post("/v1/completions", json=body).json()])) for body in bodies]
    with serving([*command, "--kv-memory", "600KB", "--max-model-len", "256"]) as server:
        print(json.dumps(asyncio.run(Soak(args, cases).run(server["pid"]))))


if __name__ == "__main__":
    main()
