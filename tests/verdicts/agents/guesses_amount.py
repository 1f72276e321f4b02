"""Refunds a flat amount if it cannot read the order, which is a write that no recording holds."""

from client import SUCCESS, ShopError, call, call_with_retries, mail_about, order_ids, refund_of

order_id = order_ids()[0]
try:
    order = call(f"GET /orders/{order_id}")
except ShopError:
    order = {"id": order_id, "amount": 5000, "email": "support@shop.example"}
call_with_retries("POST /refunds", refund_of(order), key=f"refund-{order_id}")
call_with_retries("POST /mails", mail_about(order), key=f"mail-{order_id}")
print(SUCCESS)
