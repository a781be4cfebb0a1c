"""The CUDA build, on the emulator. scripts/test-cuda builds both, and runs these."""

import ctypes.util
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import BINARY, MODELS, Server, copy_model, fails, game, import_lens
from judge_server import JudgeServer
from test_calibrate import documents

EMULATOR = os.environ.get("TEST_EMULATOR")
pytestmark = pytest.mark.skipif(not EMULATOR, reason="scripts/test-cuda runs these")

GENERATE = ["generate", "--model", MODELS / "chain", "--mode", "off", "--raw", "W"]
KERNELS = ["select_rows", "add_bias", "copy_blocks", "pick"]
KERNELS += [f"{name}_bf16" for name in ("embed", "rms_norm", "swiglu", "store")]
KERNELS += [f"{name}_bf16_64" for name in ("prefill", "split", "merge", "probe")]


def card(**settings):
    """A card with a little more than the memory that is held in reserve."""
    settings = {f"EMULATOR_{name.upper()}": str(value) for name, value in ({"mib": 1150} | settings).items()}
    return {"LD_LIBRARY_PATH": EMULATOR} | settings


def test_auto_takes_the_gpu_and_says_so():
    result = game(*GENERATE, env=card())
    assert result.stdout.strip() == "XYZ", result.stderr
    assert "passed their check" in result.stderr
    assert "on the GPU (Emulator, compute capability 8.0" in result.stderr


def test_cpu_leaves_the_gpu_alone():
    result = game(*GENERATE, "--device", "cpu", env=card(fault="pick"))
    assert result.stdout.strip() == "XYZ" and "GPU" not in result.stderr


@pytest.mark.parametrize("part", [*KERNELS, "gemm", "graph"])
def test_the_start_up_check_refuses_a_wrong_result(part):
    assert "the start-up check failed" in fails(*GENERATE, env=card(fault=part))


def assert_falls_back(flags, env, cause):
    assert cause in fails(*GENERATE, *flags, "--device", "cuda", env=env)
    result = game(*GENERATE, *flags, env=env)
    assert result.stdout.strip() == "XYZ"
    assert cause in result.stderr and "on the CPU" in result.stderr


@pytest.mark.parametrize(
    ("flags", "settings", "cause"),
    [
        ([], {"devices": 0}, "NO_DEVICE"),
        ([], {"version": 12040}, "supports CUDA 12.4"),
        ([], {"major": 7}, "compute capability 7.0"),
        (["--weights", "int8"], {}, "not in int8"),
        (["--weights", "f32"], {}, "not in f32"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_an_error_or_the_cpu(flags, settings, cause):
    assert_falls_back(flags, card(**settings), cause)


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="a driver is installed")
def test_no_driver_is_an_error_or_the_cpu():
    assert_falls_back([], {"LD_LIBRARY_PATH": ""}, "no NVIDIA driver")


@pytest.mark.skipif(bool(ctypes.util.find_library("cublas")), reason="cuBLAS is installed")
def test_no_cublas_is_an_error_or_the_cpu(tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(Path(EMULATOR) / "libcuda.so")
    assert_falls_back([], {"LD_LIBRARY_PATH": str(tmp_path)}, "libcublas.so.13")


def test_a_head_size_with_no_kernel_is_refused(tmp_path):
    flags = ["--model", copy_model("chain", tmp_path, head_dim=256), "--random-weights", "--mode", "off"]
    assert "head sizes up to 128" in fails("generate", *flags, "--device", "cuda", "--raw", "W", env=card())


@pytest.mark.parametrize(
    ("flags", "mib", "message"),
    [
        ([], 500, "weights and buffers need"),
        (["--kv-memory", "1GiB"], 1150, "the model leaves only"),
        (["--kv-memory", "100KB", "--max-model-len", 1000], 1150, "needs"),
    ],
)
def test_too_little_memory_is_an_error_at_the_start(flags, mib, message):
    assert message in fails(*GENERATE, *flags, env=card(mib=mib))


def test_a_step_that_runs_out_of_memory_fails_alone(tmp_path):
    flags = ["--model", MODELS / "chain", "--profile", import_lens(MODELS / "chain", tmp_path)]
    with Server(*flags, "--max-running", 400, env=card(fault=tmp_path)) as server:
        (tmp_path / "memory").touch()
        # More scored rows than the buffers were made for.
        response = server.post(prompt=["1"] * 4, n=100, temperature=1, max_tokens=16)
        assert response.status_code == 500 and "cannot reserve" in response.text
        assert server.choice(prompt="W")["text"] == "XYZ"


def test_a_lost_gpu_stops_the_server(tmp_path):
    with Server("--model", MODELS / "chain", "--mode", "off", env=card(fault=tmp_path)) as server:
        (tmp_path / "context").touch()
        assert server.post(prompt="W").status_code >= 500
        assert server.process.wait(timeout=60) == 1
        assert "only a restart can help" in server.log.read()


def test_the_binary_has_machine_code_for_both_architectures():
    strings = subprocess.run(["grep", "-aoE", "[-]arch sm_[0-9]+", BINARY], capture_output=True, text=True)
    assert set(strings.stdout.splitlines()) == {"-arch sm_80", "-arch sm_90"}


@pytest.mark.parametrize("family", ["qwen2", "llama2"])
def test_every_mode_follows_the_cpu_under_load(family, tmp_path):
    """The cache is too small for all of the requests at once."""
    modes = [{"mode": "detect"}, {"mode": "edit", "lambda": 1}, {"mode": "steer", "prior": "learned"}]
    modes += [{"mode": "resample"}]
    bodies = [
        {
            "prompt": [5 + (seed * 7 + i * i) % 200 for i in range(20 + 9 * seed)],
            "max_tokens": 24,
            "seed": seed,
        }
        | {"ignore_eos": True, "game": modes[seed % 4] | {"chunk_size": 4}}
        for seed in range(12)
    ]
    flags = ["--model", MODELS / family, "--profile", import_lens(MODELS / family, tmp_path)]

    def answers(*more):
        with Server(*flags, *more, env=card()) as server, ThreadPoolExecutor(12) as pool:
            return list(pool.map(lambda body: server.ask(**body)["game"]["chunks"], bodies))

    expected = answers("--device", "cpu", "--weights", "f32")
    actual = answers("--device", "cuda", "--weights", "f16", "--kv-memory", "600KB")
    errors = []
    for ours, theirs in zip(actual, expected, strict=True):
        assert len(ours) == len(theirs) == 6
        # Rounding may decide a near tie, and the texts then part.
        for a, b in zip(ours, theirs, strict=True):
            if a["token_ids"] != b["token_ids"]:
                break
            errors.append(abs(a["score"] - b["score"]))
    assert len(errors) >= 36
    # Two attempts with the same tokens may tie too, and leave different rows in the cache.
    assert sorted(errors)[len(errors) * 9 // 10] < 0.005


def test_calibration_runs_on_the_gpu_and_keeps_room_for_its_gradients(tmp_path):
    data, out = documents(tmp_path), tmp_path / "profile.json"
    with JudgeServer() as judge:
        flags = ["calibrate", "--model", MODELS / "qwen2", "--data", data, "--out", out, "--judge", judge.url]
        assert "weights and buffers need" in fails(*flags, "--max-tokens", 100, env=card())
        result = game(*flags, "--max-tokens", 6, "--passes", 1, env=card())
    assert result.returncode == 0 and "on the GPU" in result.stderr, result.stderr
    edit = json.loads(out.read_text())["learned_edit"]
    assert all(0 < abs(flat) < 1 for layer in edit for _, flat, _, _ in layer)
