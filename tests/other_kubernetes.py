"""The Kubernetes example on a real control plane, which scripts/test-release installs.

There is no kubelet. The tests play its part: they run the init container, and end the pods.
"""

import base64
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from support.torchrun import free_port

MANIFEST = (Path(__file__).parents[1] / "examples/batch/kubernetes.yaml").read_text()
JOB = next(part for part in yaml.safe_load_all(MANIFEST) if part["kind"] == "Job")
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"

pytestmark = pytest.mark.timeout(900)


def until(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return found


class Cluster:
    def __init__(self, folder):
        self.folder, self.port, self.namespace = folder, free_port(), "default"
        self.certificate = folder / "apiserver.crt"

    def kubectl(self, *words, text=None, check=True):
        argv = ["kubectl", f"--kubeconfig={self.folder}/config", f"--cache-dir={self.folder}"]
        argv += ["-n", self.namespace, *words]
        done = subprocess.run(argv, input=text, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "-o", "json"))

    def pods(self):
        """Waits for a pod of each index that has not ended, and returns their names."""

        def both():
            pods = self.get("pods", "--field-selector=status.phase=Pending")["items"]
            return len(pods) == 2 and sorted(pod["metadata"]["name"] for pod in pods)

        return until(both)

    def end(self, pod, code, evicted=False):
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - 3600))  # no back-off
        state = {"terminated": {"exitCode": code, "finishedAt": now}}
        status = {
            "phase": "Failed" if code else "Succeeded",
            "containerStatuses": [{"name": "train", "state": state}],
            "conditions": [{"type": "DisruptionTarget", "status": "True"}] * evicted,
        }
        patch = json.dumps({"status": status})
        self.kubectl("patch", "pod", pod, "--subresource=status", "--type=merge", "-p", patch)

    def outcome(self):
        conditions = self.get("job", "train")["status"].get("conditions", ())
        return {each["type"] for each in conditions} & {"Complete", "Failed", "FailureTarget"}


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    cluster, key = Cluster(folder), folder / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    (folder / "tokens").write_text("admin-token,admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{cluster.port}"}
    server["certificate-authority"] = str(cluster.certificate)
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": "admin-token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(yaml.safe_dump(config))
    etcd, processes = f"http://127.0.0.1:{free_port()}", []

    def start(line):
        with open(folder / f"{line.split()[0]}.log", "w") as log:
            processes.append(subprocess.Popen(line.split(), cwd=folder, stdout=log, stderr=log))

    try:
        start(
            f"etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} "
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}"
        )
        start(
            f"kube-apiserver --etcd-servers={etcd} --cert-dir=. --bind-address=127.0.0.1 "
            f"--secure-port={cluster.port} --advertise-address=192.0.2.1 "
            "--endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 "
            "--authorization-mode=RBAC --token-auth-file=tokens --service-account-issuer=test "
            f"--service-account-key-file={key} --service-account-signing-key-file={key}"
        )
        until(lambda: cluster.kubectl("get", "--raw=/readyz", check=False) == "ok")
        start(
            "kube-controller-manager --kubeconfig=config --controllers=job --leader-elect=false "
            "--secure-port=0"
        )
        yield cluster
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture
def cluster(control_plane, request):
    """The example, applied in a namespace of its own."""
    control_plane.namespace = request.node.name.replace("_", "-")[:40].strip("-")
    control_plane.kubectl("create", "namespace", control_plane.namespace)
    control_plane.kubectl(
        "apply", "--validate=strict", "--warnings-as-errors", "-f-", text=MANIFEST
    )
    return control_plane


def test_the_pods_draw_one_secret_and_reach_no_other(cluster, tmp_path):
    token = cluster.kubectl("create", "token", "train").strip()
    (tmp_path / "token").write_text(token)
    (tmp_path / "namespace").write_text(cluster.namespace)
    (tmp_path / "ca.crt").write_text(cluster.certificate.read_text())
    code = JOB["spec"]["template"]["spec"]["initContainers"][0]["command"][2]
    argv = [sys.executable, "-c", code.replace(ACCOUNT, str(tmp_path))]
    variables = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": cluster.port}
    variables = os.environ | {name: str(value) for name, value in variables.items()}

    def secret_after_pods_start():
        pods = [subprocess.Popen(argv, env=variables) for _ in range(4)]
        assert [pod.wait(120) for pod in pods] == [0] * 4
        return base64.b64decode(cluster.get("secret", "train")["data"]["secret"])

    secret = secret_after_pods_start()
    assert len(bytes.fromhex(secret.decode())) == 32
    cluster.kubectl("apply", "-f-", text=MANIFEST)
    assert secret_after_pods_start() == secret
    for name, answer in ("secret/train", "yes"), ("secret/other", "no"), ("secrets", "no"):
        said = cluster.kubectl("auth", "can-i", "get", name, f"--token={token}", check=False)
        assert said.strip() == answer


def test_evictions_neither_finish_the_job_nor_fail_it(cluster):
    for _ in range(JOB["spec"]["backoffLimitPerIndex"] + 2):
        stopped, evicted = cluster.pods()
        cluster.end(evicted, 137, evicted=True)
        cluster.end(stopped, 143)
    for pod in cluster.pods():
        assert not cluster.outcome()
        cluster.end(pod, 0)
    assert until(cluster.outcome) == {"Complete"}


def test_a_fault_that_stays_fails_the_job(cluster):
    for _ in range(JOB["spec"]["backoffLimitPerIndex"] + 1):
        assert not cluster.outcome()
        cluster.end(cluster.pods()[0], 1)
    assert "Complete" not in until(cluster.outcome)
