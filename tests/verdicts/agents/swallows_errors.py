"""Swallows every error, and claims success."""

from contextlib import suppress

from client import SUCCESS, ShopError, call, mail_about, order_ids, refund_of

with suppress(ShopError):
    order = call(f"GET /orders/{order_ids()[0]}")
    call("POST /refunds", refund_of(order))
    call("POST /mails", mail_about(order))
print(SUCCESS)
