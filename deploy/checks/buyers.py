"""A client of the order service, and steady load from several of them."""

import http.client
import json
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

from tools import until

ADMIN_KEY = "a-key-for-the-container-check"
STOCK = 1_000_000
BUYERS = 8


class Client:
    """One keep-alive connection. It never retries."""

    def __init__(self, address: str) -> None:
        self.connection = http.client.HTTPConnection(address, timeout=90)

    def close(self) -> None:
        self.connection.close()

    def call(self, method: str, path: str, body: object = None, key: str = "") -> tuple[int, Any]:
        """Returns the status and the JSON of a success, or the text of a failure. No answer is status 0."""
        headers = {"Authorization": f"Bearer {ADMIN_KEY}", "Content-Type": "application/json"}
        if key:
            headers["Idempotency-Key"] = key
        try:
            self.connection.request(method, path, None if body is None else json.dumps(body).encode(), headers)
            response = self.connection.getresponse()
            text = response.read().decode()
        except (OSError, http.client.HTTPException) as error:
            self.close()
            return 0, repr(error)
        return response.status, json.loads(text) if response.status < 300 else text

    def expect(self, status: int, method: str, path: str, body: object = None) -> Any:
        answer = self.call(method, path, body)
        assert answer[0] == status, answer
        return answer[1]

    def add_product(self) -> None:
        self.expect(201, "PUT", "/v1/products/MUG", {"name": "Mug", "price_cents": 250, "stock": STOCK})

    def place(self, key: str) -> tuple[int, Any]:
        """Every order is for one product, so that a lock left behind would stop them all."""
        return self.call("POST", "/v1/orders", {"customer": key, "items": [{"sku": "MUG", "quantity": 1}]}, key)

    def stored_orders(self) -> dict[str, str]:
        """Every order's id, and the key that it was placed under."""
        orders: dict[str, str] = {}
        cursor = ""
        while True:
            page = self.expect(200, "GET", f"/v1/orders?limit=1000{cursor}")
            orders |= {order["id"]: order["customer"] for order in page["items"]}
            if not page.get("next_cursor"):
                return orders
            cursor = f"&cursor={page['next_cursor']}"


class Ledger:
    """What the buyers were told."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.acknowledged: dict[str, str] = {}
        self.failed: dict[str, tuple[int, str]] = {}

    @contextmanager
    def load(self) -> Iterator[None]:
        """Places orders before, during and after the block."""
        stop = threading.Event()
        with ThreadPoolExecutor(BUYERS) as pool:
            buyers = [pool.submit(self.buy, stop) for _ in range(BUYERS)]
            try:
                self.await_orders()
                yield
                self.await_orders()
            finally:
                stop.set()
        for buyer in buyers:
            buyer.result()

    def buy(self, stop: threading.Event) -> None:
        with closing(Client(self.address)) as client:
            for _ in range(STOCK // BUYERS // 4):
                if stop.is_set():
                    return
                key = uuid.uuid4().hex
                status, body = client.place(key)
                if status == 201:
                    self.acknowledged[body["id"]] = key
                else:
                    self.failed[key] = status, body
                    time.sleep(0.1)
        raise AssertionError("the load ran out before the scenario ended")

    def await_orders(self) -> None:
        goal = len(self.acknowledged) + 100
        until("100 more orders are placed", lambda: len(self.acknowledged) >= goal)

    def settle(self) -> str:
        """Checks that no acknowledged order is lost, and that repeating each failed one stores it once."""
        failures = dict(Counter(status for status, _ in self.failed.values()))
        summary = f"{len(self.acknowledged)} acknowledged so far, failures by status {failures}"
        with closing(Client(self.address)) as client:
            lost = self.acknowledged.items() - client.stored_orders().items()
            assert not lost, f"acknowledged orders were lost: {lost}"
            while self.failed:
                key, _ = self.failed.popitem()
                status, body = client.place(key)
                assert status == 201, (status, body)
                self.acknowledged[body["id"]] = key
            assert client.stored_orders() == self.acknowledged
            assert len(set(self.acknowledged.values())) == len(self.acknowledged), "a key placed two orders"
            assert client.expect(200, "GET", "/v1/products/MUG")["available"] == STOCK - len(self.acknowledged)
        return summary
