"""A real cluster of one node, with RBAC and DNS. It is started inside `tests/kubernetes/node`."""

import json
import subprocess
from pathlib import Path

from tests.cluster.servers import TOOLS, listening
from tests.kubernetes import images

BIN = TOOLS / "kubernetes/bin"
NODE, DNS, API = "10.0.0.1", "10.96.0.10", "https://10.96.0.1"
CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{folder}/runtime.json"
options = {{BinaryName = "{runc}"}}
"""
NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "clusterDNS": [DNS],
    "clusterDomain": "cluster.local",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Mi"},
}


class Cluster:
    def __init__(self, servers):
        self.servers, self.folder, self.config = servers, servers.folder, servers.folder / "admin.conf"

    def start(self):
        self._start_containerd()
        self._start_control_plane()
        (self.folder / "kubelet.json").write_text(json.dumps(KUBELET))
        flags = [f"--config={self.folder}/kubelet.json", f"--node-ip={NODE}"]
        self.servers.start("kubelet", [BIN / "kubelet", f"--kubeconfig={self.config}", *flags])
        zone = f"kubernetes cluster.local {{\n kubeconfig {self.config} tests\n }}"
        (self.folder / "Corefile").write_text(f".:53 {{\n bind {DNS}\n {zone}\n}}\n")
        self.servers.start("dns", [BIN / "coredns", "-conf", self.folder / "Corefile"])
        images.load(self.folder)
        self.servers.wait(lambda: " Ready" in self.kubectl("get", "nodes"))
        # The node has no GPU, but the scheduler needs only to be told that it has.
        gpus = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "2"}}})
        self.kubectl("patch", "node/node", "--subresource=status", "--type=merge", f"--patch={gpus}")

    def kubectl(self, *arguments, stdin=None):
        done = self.call("kubectl", *arguments, stdin=stdin)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def call(self, program, *arguments, stdin=None, folder=None):
        command = [BIN / program, f"--kubeconfig={self.config}", *map(str, arguments)]
        return subprocess.run(command, input=stdin, cwd=folder, capture_output=True, text=True)

    def get(self, kind, *flags):
        return json.loads(self.kubectl("get", kind, "--output=json", *flags))["items"]

    def write_config(self, file: Path, token):
        cluster = {"server": API, "certificate-authority": str(self.folder / "certificates/apiserver.crt")}
        config = {
            "clusters": [{"name": "tests", "cluster": cluster}],
            "users": [{"name": "tests", "user": {"token": token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests", "namespace": "ranking"}}],
            "current-context": "tests",
        }
        file.write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
        return file

    def _start_containerd(self):
        (self.folder / "cni").mkdir()
        (self.folder / "cni/pods.conf").write_text(json.dumps(NETWORK))
        (self.folder / "runtime.json").write_text(json.dumps(images.runtime_spec()))
        config = self.folder / "containerd.toml"
        config.write_text(CONTAINERD.format(folder=self.folder, pause=images.PAUSE, runc=BIN / "runc"))
        self.servers.start("containerd", ["containerd", "--config", config])

    def _start_control_plane(self):
        folder, start = self.folder, self.servers.start
        key, certificate = folder / "certificates/apiserver.key", folder / "certificates/apiserver.crt"
        key.parent.mkdir()
        names = f"subjectAltName=IP:10.96.0.1,IP:{NODE},DNS:kubernetes.default.svc"
        request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=tests", "-addext", names]
        self.servers.run("openssl", *request, "-keyout", key, "-out", certificate)
        (folder / "tokens.csv").write_text("tests-only,admin,1,system:masters\n")
        self.write_config(self.config, "tests-only")
        start("etcd", [BIN / "etcd", "--data-dir=/var/lib/etcd"])
        self.servers.wait(lambda: listening(2379))
        flags = {
            "etcd-servers": "http://127.0.0.1:2379",
            "watch-cache": "false",  # With this old etcd, the cache refuses the watches of Spark's client.
            "advertise-address": NODE,
            "secure-port": 443,
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-cluster-ip-range": "10.96.0.0/16",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "kubelet-preferred-address-types": "InternalIP",
        }
        start("apiserver", [BIN / "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())])
        self.servers.wait(lambda: self.call("kubectl", "get", "--raw=/readyz").returncode == 0)
        alone = [f"--kubeconfig={self.config}", "--leader-elect=false", "--secure-port=0"]
        start("controllers", [BIN / "kube-controller-manager", *alone, f"--root-ca-file={certificate}"])
        start("kube-scheduler", [BIN / "kube-scheduler", *alone])
