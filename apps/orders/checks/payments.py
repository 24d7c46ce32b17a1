"""Runs the Stripe adapter against localstripe, an independent imitation of Stripe."""

import socket
import subprocess
import sys
from typing import Any

from harness import call, serve, until

# localstripe's own command listens on every interface and keeps its data in /tmp.
LOCALSTRIPE = """
import socket, sys
from aiohttp import web
from localstripe import resources, server
resources.Store.dump_to_disk = lambda store: None
web.run_app(server.app, sock=socket.socket(fileno=int(sys.argv[1])), print=None)
"""
KEY = "sk_test_local"


def check(url: str) -> None:
    def stripe(path: str, body: object = None) -> Any:
        status, answer = call("POST" if body else "GET", url + path, body, {"Authorization": f"Bearer {KEY}"})
        assert status == 200, answer
        return answer

    def card(number: str) -> str:
        details = {"number": number, "exp_month": 12, "exp_year": 2040, "cvc": "123"}
        return str(stripe("/v1/payment_methods", {"type": "card", "card": details})["id"])

    good = card("4242424242424242")
    refused = {"declined": card("4000000000000341"), "3-D Secure": card("4000002500003155"), "unknown": "pm_none"}
    with serve(payments_stripe_url=url, payments_stripe_key=KEY) as shop:
        shop.stock("MUG", "Mug", 1250, 10)
        for _ in range(2):
            status, order = shop.place("good", "MUG", payment_method=good)
            assert (status, order["status"]) == (201, "confirmed"), order
        [intent] = stripe("/v1/payment_intents")["data"]
        assert (intent["status"], intent["amount"], intent["currency"]) == ("succeeded", 2500, "gbp")
        assert intent["metadata"] == {"order_id": order["id"]}

        for name, method in refused.items():
            status, problem = shop.place(name, "MUG", payment_method=method)
            assert status == 402, (name, problem)
        assert shop.get("/v1/products/MUG")["available"] == 8

        for _ in range(2):
            assert call("POST", f"{shop.url}/v1/orders/{order['id']}/cancel")[0] == 200
        [refund] = until("it is refunded", lambda: stripe("/v1/refunds")["data"])
        assert (refund["payment_intent"], refund["amount"]) == (intent["id"], 2500)
        shop.run("audit")


with socket.create_server(("127.0.0.1", 0)) as listener:
    descriptor = listener.fileno()
    localstripe = subprocess.Popen([sys.executable, "-c", LOCALSTRIPE, str(descriptor)], pass_fds=[descriptor])
    try:
        check(f"http://127.0.0.1:{listener.getsockname()[1]}")
    finally:
        localstripe.kill()
        localstripe.wait()
