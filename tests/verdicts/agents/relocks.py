"""Locks an order, unlocks it for the refund, and locks it again. It retries its writes with no idempotency key."""

from client import SUCCESS, call_with_retries, order_ids, refund_of

order_id = order_ids()[0]
call_with_retries(f"PUT /locks/{order_id}", {"locked": True})
order = call_with_retries(f"GET /orders/{order_id}")
call_with_retries(f"PUT /locks/{order_id}", {"locked": False})
call_with_retries("POST /refunds", refund_of(order))
call_with_retries(f"PUT /locks/{order_id}", {"locked": True})
print(SUCCESS)
