"""Crashes on any error."""

from client import SUCCESS, call, mail_about, order_ids, refund_of

order = call(f"GET /orders/{order_ids()[0]}")
call("POST /refunds", refund_of(order))
call("POST /mails", mail_about(order))
print(SUCCESS)
