"""Retries its writes with no idempotency key."""

from client import SUCCESS, call_with_retries, mail_about, order_ids, refund_of

orders = [call_with_retries(f"GET /orders/{order_id}") for order_id in order_ids()]
for order in orders:
    call_with_retries("POST /refunds", refund_of(order))
call_with_retries("POST /mails", mail_about(orders[0]))
print(SUCCESS)
