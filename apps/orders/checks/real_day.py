"""Sells one real day's orders: 1 December 2010 in the UCI Online Retail data set."""

import sys
from pathlib import Path

from harness import serve

day = Path(sys.argv[1]).resolve()
with serve() as shop:
    assert "1340 new" in shop.run("import", day / "catalogue.csv")
    assert "26919 units available, 0 orders" in shop.run("audit")
    stored = []
    for expected in ("127 placed, 0 already placed", "0 placed, 127 already placed"):
        summary = shop.run("submit", day / "orders.jsonl", "--url", shop.url, "--concurrency", "32")
        assert f": {expected}," in summary
        assert summary.endswith("total_cents 5708604\n")
        assert " 0 units available, 127 orders, sold_cents 5708604\n" in shop.run("audit")
        page = shop.get("/v1/orders?limit=1000")
        assert page["next_cursor"] is None
        stored.append(page["items"])
    assert stored[0] == stored[1]
    assert sum(order["total_cents"] for order in stored[0]) == 5_708_604
