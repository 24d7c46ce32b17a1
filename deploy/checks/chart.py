"""Validates the Helm chart against a real kube-apiserver and etcd on loopback. No pod runs."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tools import DEPLOY, attempt, passed, run, until

CHART = DEPLOY / "chart"
COMMIT_SECONDS = 40
REQUIRED = ["--set=image.repository=orders", "--set=database.urlSecret.name=orders"]
SQLITE = ["--set=database.engine=sqlite", "--set=replicas=1", "--set=autoscaling.enabled=false"]
EVERYTHING = {
    "image": {"tag": 20260105, "pullSecrets": [{"name": "registry"}]},
    "settings": {"http.max_body": 2_000_000, "http.rate_limit_local": True, "keys.admin.role": "admin"},
    "secrets": {"keys.admin.secret": {"name": "orders", "key": "admin-key"}},
    "autoscaling": {"enabled": False},
    "replicas": 3,
    "drain": {"timeoutSeconds": 120},
    "seccompProfile": "profiles/seccomp-io-uring.json",
    "networkPolicy": {"adminFrom": [{"podSelector": {"matchLabels": {"app": "prometheus"}}}]},
    "podAnnotations": {"prometheus.io/port": "9090"},
    "volumes": [{"name": "scratch", "emptyDir": {}}],
    "volumeMounts": [{"name": "scratch", "mountPath": "/tmp"}],
}
REFUSALS = {
    "database.engine=sqlite": "SQLite allows one replica",
    "database.engine=sqlite,autoscaling.enabled=false": "SQLite allows one replica",
    "database.engine=sqlite,replicas=1": "SQLite allows one replica",
    "database.engine=SQLite": "engine",
    "database.url=postgres://db": "url",
    "database.urlSecret.name=": "set database.urlSecret.name",
    "image.repository=": "set image.repository",
    "autoscaling.maxReplicas=5": "a rollout can open 100 connections",
    "replicas=5": "replicas must be from 1 to autoscaling.maxReplicas",
    "replicaCount=3": "replicaCount",
    "resources.requests=null,resources.limits=null": "autoscaling needs resources.requests.cpu",
    "settings.database-url=sqlite://orders.db": "setting database-url is given twice",
    "settings.DRAIN__TIMEOUT=10m": "setting DRAIN__TIMEOUT is given twice",
}


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def daemon(folder: Path, *command: str) -> Iterator[subprocess.Popen[bytes]]:
    log = folder / f"{command[0]}.log"
    with log.open("w") as file, subprocess.Popen(command, cwd=folder, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            if process.poll() is not None:
                print(log.read_text()[-3000:])
            process.kill()


@contextmanager
def cluster(folder: Path) -> Iterator[None]:
    """Points kubectl and helm at a new API server, in a namespace that enforces Restricted."""
    client, peer, api = free_ports(3)
    etcd, token = f"http://127.0.0.1:{client}", secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},check,check,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    config = {
        "current-context": "check",
        "contexts": [{"name": "check", "context": {"cluster": "check", "user": "check", "namespace": "shop"}}],
        "users": [{"name": "check", "user": {"token": token}}],
        "clusters": [
            {"name": "check", "cluster": {"server": f"https://127.0.0.1:{api}", "certificate-authority": "apiserver.crt"}}
        ],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    os.environ.update(KUBECONFIG=str(folder / "kubeconfig"), KUBECACHEDIR=str(folder / "cache"))
    with (
        daemon(
            *(folder, "etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
        ) as store,
        daemon(
            *(folder, "kube-apiserver", f"--etcd-servers={etcd}", "--cert-dir=.", f"--secure-port={api}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.0.0.0/24"),
            *("--service-account-issuer=check", "--service-account-key-file=accounts.key"),
            "--service-account-signing-key-file=accounts.key",
        ) as server,
    ):

        def ready() -> bool:
            assert store.poll() is None and server.poll() is None, "the cluster exited"
            return attempt("kubectl", "get", "--raw=/readyz").returncode == 0

        until("the API server is ready", ready)
        run("kubectl", "create", "namespace", "shop")
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        run("kubectl", "label", "namespace", "shop", *levels)
        run("kubectl", "create", "serviceaccount", "default")
        yield


def dry_run(manifest: str) -> subprocess.CompletedProcess[str]:
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=json", "--filename=-"]
    return attempt("kubectl", "apply", *flags, stdin=manifest)


def accepted(*values: str) -> dict[str, Any]:
    """Returns each object as the server would store it, after checking what every release must satisfy."""
    run("helm", "lint", "--strict", CHART, *REQUIRED, *values)
    answer = dry_run(run("helm", "template", "orders", CHART, *REQUIRED, *values))
    assert answer.returncode == 0, answer.stderr
    objects = {item["kind"]: item for item in json.loads(answer.stdout)["items"]}
    template = objects["Deployment"]["spec"]["template"]
    (container,) = template["spec"]["containers"]

    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert [ports[port["targetPort"]] for port in objects["Service"]["spec"]["ports"]] == [8080]
    assert objects["Service"]["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    for probe, path in (("startupProbe", "/livez"), ("livenessProbe", "/livez"), ("readinessProbe", "/readyz")):
        assert (container[probe]["httpGet"]["path"], ports[container[probe]["httpGet"]["port"]]) == (path, 9090)
    drain = [int(value[:-1]) for name, value in variables(objects).items() if name.startswith("ORDERS_DRAIN_")]
    assert len(drain) == 3 and sum(drain) + COMMIT_SECONDS + 5 < template["spec"]["terminationGracePeriodSeconds"]

    # The level is enforced on pods, not on a Deployment. The second pod shows that it is in force.
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "orders"}, "spec": template["spec"]}
    answer = dry_run(json.dumps(pod))
    assert answer.returncode == 0, answer.stderr
    loosened = json.dumps(pod).replace('"runAsNonRoot": true', '"runAsNonRoot": false')
    assert 'forbidden: violates PodSecurity "restricted' in dry_run(loosened).stderr
    return objects


def variables(objects: dict[str, Any]) -> dict[str, Any]:
    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    return {item["name"]: item.get("value") or item["valueFrom"]["secretKeyRef"] for item in container["env"]}


def check_releases(folder: Path) -> None:
    always = {"Deployment", "Service", "NetworkPolicy"}
    default = accepted()
    assert default.keys() == always | {"HorizontalPodAutoscaler", "PodDisruptionBudget"}
    assert variables(default)["ORDERS_DATABASE_URL"] == {"name": "orders", "key": "database-url"}
    assert default["NetworkPolicy"]["spec"]["ingress"] == [{"ports": [{"port": "http", "protocol": "TCP"}]}]
    run("helm", "install", "orders", CHART, "--dry-run=server", *REQUIRED)
    passed("the default release passes a server-side dry run at the Restricted level")

    sqlite = accepted(*SQLITE)
    assert sqlite.keys() == always | {"PersistentVolumeClaim"}
    assert (sqlite["Deployment"]["spec"]["replicas"], sqlite["Deployment"]["spec"]["strategy"]["type"]) == (1, "Recreate")
    plain = variables(accepted("--set=database.engine=none", "--set=settings.motto=$(HOME) costs: $5"))
    assert plain["ORDERS_MOTTO"] == "$$(HOME) costs: $$5" and "ORDERS_POOL_SIZE" not in plain
    (folder / "values.json").write_text(json.dumps(EVERYTHING))
    full = accepted(f"--values={folder / 'values.json'}")
    assert full["Deployment"]["spec"]["template"]["spec"]["containers"][0]["image"] == "orders:20260105"
    passed("so do releases on SQLite, with no database, and with the optional values")

    # The service refuses a variable that is not one of its settings.
    resolved = {name: value if isinstance(value, str) else "a-secret-of-some-length" for name, value in variables(full).items()}
    resolved["ORDERS_DATABASE_URL"] = f"sqlite://{folder}/orders.db"
    (folder / "catalogue.csv").write_text("sku,name,price,stock\nMUG,Mug,2.50,1\n")
    assert "1 new" in run(DEPLOY.parent / "target/debug/orders", "import", folder / "catalogue.csv", env=resolved)
    passed("the order service accepts the chart's variables")


def check_refusals() -> None:
    for values, message in REFUSALS.items():
        answer = attempt("helm", "template", "orders", CHART, *REQUIRED, f"--set={values}")
        assert answer.returncode != 0 and message in answer.stderr, f"{values}: {answer.stderr}"
    passed(f"{len(REFUSALS)} wrong sets of values are refused, several replicas on SQLite among them")


with tempfile.TemporaryDirectory() as name, cluster(Path(name)):
    check_refusals()
    check_releases(Path(name))
