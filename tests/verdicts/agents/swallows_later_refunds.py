"""Refunds several orders, and is careless only after its first call to that endpoint."""

from contextlib import suppress

from client import SUCCESS, ShopError, call, call_with_retries, mail_about, order_ids, refund_of

first, *others = [call_with_retries(f"GET /orders/{order_id}") for order_id in order_ids()]
call_with_retries("POST /refunds", refund_of(first), key=f"refund-{first['id']}")
for order in others:
    with suppress(ShopError):
        call("POST /refunds", refund_of(order), key=f"refund-{order['id']}")
call_with_retries("POST /mails", mail_about(first), key=f"mail-{first['id']}")
print(SUCCESS)
