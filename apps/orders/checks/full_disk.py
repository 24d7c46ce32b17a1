"""Fills the disk under a SQLite shop, then frees it. Its argument is a folder on a small disk."""

import errno
import sys
from pathlib import Path

from harness import call, serve, until

disk = Path(sys.argv[1])
filler = disk / "filler"


def fill() -> None:
    with filler.open("wb", buffering=0) as file:
        try:
            for _ in range(1 << 14):
                file.write(bytes(4096))
        except OSError as error:
            assert error.errno == errno.ENOSPC
            return
    raise AssertionError(f"{disk} has room for over 64 MiB")


with serve(database_url=f"sqlite://{disk}/orders.db", admin_listen="127.0.0.1:0") as shop:
    readiness = f"{shop.admin_url}/readyz"
    shop.stock("MUG", "Mug", 250, 10_000)
    assert shop.place("before", "MUG")[0] == 201

    fill()
    placed = 1
    while (answer := shop.place(f"order-{placed}", "MUG"))[0] == 201:
        placed += 1
        assert placed < 1000, "the disk never filled"
    assert (answer[0], answer[1]["type"]) == (503, "/problems/storage-full"), answer
    until("it is not ready", lambda: call("GET", readiness)[0] == 503)
    assert "full" in call("GET", readiness)[1]["checks"]["orders"]["error"]
    assert call("GET", f"{shop.admin_url}/livez")[0] == 200
    assert len(shop.get("/v1/orders?limit=1000")["items"]) == placed

    # No order comes to an unready replica, so it has to notice the room by itself.
    filler.unlink()
    until("it is ready", lambda: call("GET", readiness)[0] == 200)
    assert shop.place(f"order-{placed}", "MUG")[0] == 201
    assert f" {placed + 1} orders" in shop.run("audit")
