"""A checkout for the page to signal."""

from shop import _StandIn, once

stock = _StandIn("stock")
once.enqueue(once.app.signature("shop.checkout", (7,)), key="checkout:7")
