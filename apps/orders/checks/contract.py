"""Lets schemathesis test the API against the service's own OpenAPI document."""

import subprocess

from harness import call, serve

KEY = "0123456789abcdef"
BEARER = {"Authorization": f"Bearer {KEY}"}

with serve(keys__tester__secret=KEY, keys__tester__role="admin") as shop:
    # The document's examples order this product, which leads on to reading and cancelling.
    mug = {"name": "Mug", "price_cents": 250, "stock": 1_000_000}
    assert call("PUT", f"{shop.url}/v1/products/MUG", mug, BEARER)[0] == 201
    subprocess.run(
        [
            *("schemathesis", "run", f"{shop.url}/openapi.json"),
            *("--header", f"Authorization: Bearer {KEY}"),
            # No schema can say which SKUs exist, so a request that fits it may still be refused.
            *("--checks", "all", "--exclude-checks", "positive_data_acceptance"),
            *("--max-examples", "25", "--seed", "1", "--no-color"),
        ],
        cwd=shop.folder,
        check=True,
    )
    shop.run("audit")
