"""The chart on a real API server, the image's start command, replicas behind a proxy, and a soak."""

import getpass
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
import yaml
from harness import BINARY, MODELS, ROOT, Server, eventually, free_port, full_profile, node, tool

CHART = ROOT / "deploy/helm/game"
KEY = ["--set", "apiKey.value=sesame"]
EVERYTHING = [
    *KEY,
    *[
        "--values",
        CHART / "values-a100.yaml",
        "--set",
        "hfToken.value=hf_x,revision=1234567,args={--max-queue,9}",
    ],
    *["--set", "calibration.enabled=true,calibration.existingClaim=data,dashboard.enabled=true"],
    *["--set-file", f"profile.json={ROOT}/tests/fixtures/profile-format-3.json"],
]
OPTIONS = "serviceMonitor.enabled=true,keda.enabled=true,keda.prometheusUrl=http://prometheus:9090"
OPTIONS += ",inferencePool.enabled=true,inferencePool.endpointPicker.name=picker"


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def answers(url, **options):
    with suppress(httpx.TransportError):
        return httpx.get(url, verify=False, **options).is_success


def helm(*args):
    return subprocess.run([tool("helm"), *args], capture_output=True, text=True)


def rendered(*values):
    result = helm("template", "rag", CHART, *values)
    assert result.returncode == 0, result.stderr
    return {
        (item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(result.stdout) if item
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Flags for helm and kubectl. The namespace admits only pods that meet the restricted standard."""
    folder, (store, peer, port) = (
        tmp_path_factory.mktemp("cluster"),
        (f"127.0.0.1:{free_port()}" for _ in range(3)),
    )
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    etcd = [tool("etcd"), f"--data-dir={folder}/etcd", f"--listen-peer-urls=http://{peer}"]
    etcd += [f"--listen-client-urls=http://{store}", f"--advertise-client-urls=http://{store}"]
    api = [
        tool("kube-apiserver"),
        f"--etcd-servers=http://{store}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens",
    ]
    api += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    api += [
        f"--secure-port={port.split(':')[1]}",
        "--service-account-issuer=https://test",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    api += [f"--service-account-key-file={folder}/key", f"--service-account-signing-key-file={folder}/key"]
    config = {
        "clusters": [
            {"name": "test", "cluster": {"server": f"https://{port}", "insecure-skip-tls-verify": True}}
        ],
        "users": [{"name": "test", "user": {"token": "token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folder / "config").write_text(json.dumps(config | {"current-context": "test"}))
    flags = [f"--kubeconfig={folder}/config"]
    with running(*etcd), running(*api):
        eventually(lambda: answers(f"https://{port}/readyz", headers={"Authorization": "Bearer token"}))
        subprocess.run(
            [
                tool("kubectl"),
                *flags,
                "label",
                "namespace",
                "default",
                "pod-security.kubernetes.io/warn=restricted",
            ],
            check=True,
        )
        yield flags


@pytest.mark.parametrize(
    "values",
    [
        ["--set", "apiKey.none=true,strategy.type=Recreate"],
        [
            "--set",
            "apiKey.existingSecret=keys,hfToken.existingSecret=hub,profile.existingClaim=a,modelCache.existingClaim=b",
        ],
        EVERYTHING,
    ],
    ids=["open", "existing", "everything"],
)
def test_kubernetes_accepts_the_chart_with_no_warning(cluster, values):
    assert helm("lint", "--strict", CHART, *values).returncode == 0
    strictly = [
        "kubectl",
        *cluster,
        "create",
        "--dry-run=server",
        "--validate=strict",
        "--warnings-as-errors",
        "--filename=-",
    ]
    subprocess.run(strictly, input=yaml.safe_dump_all(rendered(*values).values()), text=True, check=True)
    for command in (
        ["install", "rag", CHART, *values],
        ["upgrade", "rag", CHART, *values, "--set=model=a/b"],
        ["uninstall", "rag"],
    ):
        result = helm(*command, *cluster)
        assert result.returncode == 0, result.stderr


def test_the_chart_serves_no_one_without_a_key_unless_told_to():
    assert "apiKey.none=true" in helm("template", CHART).stderr


def test_the_options_fit_their_schemas_and_select_only_the_servers():
    items = {kind: item for (kind, _), item in rendered(*EVERYTHING, "--set", OPTIONS).items()}
    resources = json.dumps([items["ScaledObject"], items["ServiceMonitor"]])
    node("resources.js", input=resources)
    pod, pool = items["Deployment"]["spec"]["template"], items["InferencePool"]["spec"]
    assert (
        pool["selector"]["matchLabels"] == items["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
    )
    assert pool["targetPorts"] == [{"number": pod["spec"]["containers"][0]["ports"][0]["containerPort"]}]
    assert (
        items["ServiceMonitor"]["spec"]["selector"]["matchLabels"] == items["Service"]["metadata"]["labels"]
    )
    assert (
        "replicas" not in items["Deployment"]["spec"] and "metadata" not in items["Job"]["spec"]["template"]
    )


def test_the_charts_arguments_start_a_server_in_the_images_environment(tmp_path):
    values = [*EVERYTHING, "--set", f"device=cpu,revision=,unreadySeconds=0,model={MODELS / 'llama2'}"]
    items, dockerfile = rendered(*values), (ROOT / "Dockerfile").read_text()
    [container] = items["Deployment", "rag-game"]["spec"]["template"]["spec"]["containers"]
    for name, text in {
        "keys/api-keys": "sesame",
        "profile/profile.json": items["ConfigMap", "rag-game-profile"]["data"]["profile.json"],
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    env = dict(re.findall(r"(GAME_\w+)=(\S+)", dockerfile)) | {
        "GAME_HOST": "127.0.0.1",
        "GAME_PORT": str(free_port()),
    }
    env |= {"PATH": os.environ["PATH"]} | {
        item["name"]: item["value"] for item in container["env"] if "value" in item
    }
    [health_check] = set(re.findall(r"HEALTHCHECK .* CMD (.*)", dockerfile))
    with running(
        BINARY, *(arg.replace("/etc/game", str(tmp_path)) for arg in container["args"]), env=env
    ) as process:
        eventually(
            lambda: subprocess.run(health_check, shell=True, env=env).returncode == 0 or process.poll()
        )
        url = f"http://127.0.0.1:{env['GAME_PORT']}/v1/models"
        assert answers(url, headers={"Authorization": "Bearer sesame"}) and not answers(url)
        process.terminate()
        assert process.wait(60) == 0 and subprocess.run(health_check, shell=True, env=env).returncode != 0


def test_replicas_restart_in_turn_behind_a_proxy_and_no_stream_notices(tmp_path):
    ports, front = [free_port(), free_port()], free_port()
    config = re.sub(
        r":800(\d)",
        lambda last: f":{[front, *ports][int(last[1])]}",
        (ROOT / "deploy/nginx.conf").read_text(),
    )
    main = f"daemon off; master_process off; pid pid; user {getpass.getuser()};"
    folders = "".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (tmp_path / "nginx.conf").write_text(f"{main} events {{}} http {{ access_log off; {folders}\n{config} }}")
    proxy = [tool("nginx"), "-p", tmp_path, "-c", tmp_path / "nginx.conf", "-e", "stderr"]
    flags = [
        "--model",
        MODELS / "chain",
        "--profile",
        full_profile(MODELS / "chain", tmp_path),
        "--threads",
        1,
    ]
    done = threading.Event()

    def load():
        count = 0
        with httpx.Client(base_url=f"http://127.0.0.1:{front}", timeout=600) as http:
            while not done.is_set():
                text = http.post(
                    "/v1/completions", json={"prompt": "0", "max_tokens": 800, "stream": True}
                ).text
                assert text.endswith("data: [DONE]\n\n"), text[-300:]
                assert "".join(re.findall(r'"index":0,"text":"(\d*)","logprobs"', text)) == "1234567890" * 80
                count += 1
        return count

    def is_busy(replica):
        return replica.metrics()["vllm:request_success_total"] >= 10 or any(
            client.done() for client in clients
        )

    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        replicas = [stack.enter_context(Server(*flags, port=port)) for port in ports]
        stack.enter_context(running(*proxy))
        eventually(lambda: answers(f"http://127.0.0.1:{front}/health"))
        clients = [pool.submit(load) for _ in range(8)]
        try:
            for index, port in enumerate(ports):
                eventually(lambda: all(map(is_busy, replicas)))
                replicas[index].process.terminate()
                assert replicas[index].process.wait(120) == 0
                replicas[index] = stack.enter_context(Server(*flags, port=port))
            eventually(lambda: all(map(is_busy, replicas)))
        finally:
            done.set()
        assert all(client.result() > 0 for client in clients)


def test_a_short_soak():
    soak = [sys.executable, ROOT / "scripts/soak.py", "--game", BINARY, "--minutes=0", "--requests=5"]
    assert json.loads(subprocess.check_output(soak))["requests"].keys() == {
        "plain",
        "stream",
        "hang up",
        "stall",
        "flood",
    }


@pytest.mark.parametrize(("gpus", "device"), [(0, "cpu"), (1, "cuda")])
def test_calibration_takes_a_gpu_only_if_it_was_given_one(gpus, device):
    limit = ["--set", r"calibration.resources.limits.nvidia\.com/gpu=1"] * gpus
    [job] = [item for (kind, _), item in rendered(*EVERYTHING, *limit).items() if kind == "Job"]
    assert f"--device={device}" in job["spec"]["template"]["spec"]["containers"][0]["args"]
