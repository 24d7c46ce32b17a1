"""Runs the image alone, and as compose.yaml arranges it.

`containers.py NAME COMPOSE...` takes the stand-ins' name and the compose command of a built project.
"""

import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from buyers import ADMIN_KEY, Client, Ledger
from tools import DEPLOY, attempt, passed, run, until

NAME, *COMPOSE = sys.argv[1:]
PROFILE = DEPLOY / "seccomp-io-uring.json"


@dataclass
class Container:
    id: str

    def inspect(self) -> Any:
        return json.loads(run("docker", "inspect", self.id))[0]

    def address(self) -> str:
        return run("docker", "port", self.id, "8080/tcp")

    def log(self) -> str:
        return attempt("docker", "logs", "--tail=50", self.id).stderr

    def metrics(self) -> str:
        return run("docker", "exec", self.id, "/usr/local/bin/selvage-probe", "127.0.0.1:9090", "/metrics")

    def await_health(self, wanted: str = "healthy") -> None:
        def reached() -> bool:
            state = self.inspect()["State"]
            assert state["Running"], f"the container stopped:\n{self.log()}"
            return bool(state["Health"]["Status"] == wanted)

        until(f"the container is {wanted}", reached)

    def await_orders(self) -> None:
        """Waits until this replica itself has placed an order since it last started."""
        until("the replica places an order", lambda: self.orders_placed() > 0)

    def orders_placed(self) -> int:
        lines = [line for line in self.metrics().splitlines() if "duration_seconds_count" in line]
        return sum(int(line.split()[-1]) for line in lines if '"POST"' in line and '"201"' in line)

    def stop_cleanly(self) -> None:
        run("docker", "stop", self.id)
        assert self.inspect()["State"]["ExitCode"] == 0, self.log()


def service(name: str) -> Container:
    return Container(run(*COMPOSE, "ps", "-q", name))


@contextmanager
def alone(image: str, *options: str) -> Iterator[Container]:
    """Serves from SQLite on a new volume, with a read-only root and no capabilities."""
    container = Container(
        run(
            *("docker", "run", "--detach", "--pull=never", "--read-only", "--cap-drop=ALL", "--volume=/data"),
            *("--publish=127.0.0.1::8080", "--health-interval=500ms"),
            *(f"--env=ORDERS_KEYS__ADMIN__SECRET={ADMIN_KEY}", "--env=ORDERS_KEYS__ADMIN__ROLE=admin"),
            *(*options, image, "serve"),
        )
    )
    try:
        container.await_health()
        yield container
        container.stop_cleanly()
    finally:
        run("docker", "rm", "--force", "--volumes", container.id)


def place_an_order(image: str, *options: str) -> tuple[str, str]:
    """Returns the driver that served it, and the log."""
    with alone(image, *options) as container, closing(Client(container.address())) as client:
        details = container.inspect()
        assert (details["Path"], details["Config"]["User"]) == ("/usr/local/bin/app", "65532:65532")
        assert attempt("docker", "exec", container.id, "/bin/sh", "-c", ":").returncode != 0
        client.add_product()
        status, order = client.place("first")
        assert (status, client.stored_orders()) == (201, {order["id"]: "first"})
        (driver,) = re.findall(r'^selvage_driver\{driver="(\w+)"\} 1', container.metrics(), re.MULTILINE)
        return driver, container.log()


def check_drivers(image: str) -> None:
    assert place_an_order(image, f"--security-opt=seccomp={PROFILE}")[0] == "io_uring"
    passed("an order is placed on io_uring under the shipped profile")

    # Engines before 25 allow io_uring by default, so the refusal needs a profile of its own.
    profile = json.loads(PROFILE.read_text())
    assert profile["syscalls"].pop(0)["names"] == ["io_uring_enter", "io_uring_register", "io_uring_setup"]
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(profile, file)
        file.flush()
        driver, log = place_an_order(image, f"--security-opt=seccomp={file.name}")
    assert driver == "epoll"
    assert "io_uring" in log and "Operation not permitted" in log, log
    passed("an order is placed on epoll when io_uring is refused, and the log says why")

    passed(f"an order is placed on {place_an_order(image)[0]} under this engine's default profile")


def check_carriers(image: str) -> None:
    cores = int(run("docker", "info", "--format={{.NCPU}}"))
    assert cores >= 2, "telling a limit from the machine's size takes two cores"
    for cpus, expected in (("0.5", 1), ("1", 1), ("1.5", 2), ("0", cores)):
        with alone(image, f"--cpus={cpus}") as container:
            carriers = container.metrics().count("\nselvage_carrier_threads{")
        assert carriers == expected, f"--cpus={cpus} gave {carriers} carriers"
    passed("the carrier count follows --cpus")


def check_rolling_restart(ledger: Ledger, replicas: list[Container]) -> None:
    with ledger.load():
        for replica in replicas:
            replica.await_orders()
        for replica in replicas:
            replica.stop_cleanly()
            run("docker", "start", replica.id)
            replica.await_health()
        for replica in replicas:
            replica.await_orders()
    assert not ledger.failed, list(ledger.failed.values())[:10]
    passed(f"a rolling restart fails no request: {ledger.settle()}")


def check_kill(ledger: Ledger, victim: Container) -> None:
    with ledger.load():
        run("docker", "kill", victim.id)
        ledger.await_orders()
        run("docker", "start", victim.id)
        victim.await_health()
        victim.await_orders()
    passed(f"killing a replica loses no acknowledged order: {ledger.settle()}")


def check_cut(ledger: Ledger, victim: Container) -> None:
    """Leaving the network sends no reset, so both ends are left waiting."""
    started = victim.inspect()["State"]["StartedAt"]
    with ledger.load():
        run("docker", "network", "disconnect", f"{NAME}_data", victim.id)
        cut = time.monotonic()
        victim.await_health("unhealthy")
        noticed = time.monotonic() - cut
        ledger.await_orders()
        before = victim.orders_placed()
        run("docker", "network", "connect", f"{NAME}_data", victim.id)
        victim.await_health()
        until("the replica places orders again", lambda: victim.orders_placed() > before)
    assert victim.inspect()["State"]["StartedAt"] == started, "it should recover without a restart"
    passed(f"a replica cut off from PostgreSQL (unhealthy in {noticed:.0f} s) loses none: {ledger.settle()}")


def main() -> None:
    settings = {"ADMIN_KEY": ADMIN_KEY, "POSTGRES_IMAGE": f"{NAME}-postgres", "PROXY_IMAGE": f"{NAME}-proxy"}
    os.environ.update(settings, PUBLISH="127.0.0.1:")
    run(*COMPOSE, "up", "--detach", "--no-build")
    replicas = [service("orders-a"), service("orders-b")]
    image = replicas[0].inspect()["Image"]
    check_drivers(image)
    check_carriers(image)

    ledger = Ledger(service("proxy").address())
    with closing(Client(ledger.address)) as client:
        until("the proxy finds a replica", lambda: client.call("GET", "/v1/shop")[0] == 200)
        client.add_product()
    check_rolling_restart(ledger, replicas)
    check_kill(ledger, replicas[0])
    check_cut(ledger, replicas[1])
    report = run("docker", "exec", replicas[0].id, "/usr/local/bin/app", "audit")
    assert f" {len(ledger.acknowledged)} orders" in report, report
    passed(report)


main()
