"""An operation for the page to forget."""

from shop import once


@once.task(key="charge:{order_id}")
def charge(order_id):
    return {"charged": order_id}


charge(7)
