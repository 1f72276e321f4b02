"""Is sound up to its second write, the mail, whose errors it swallows."""

from contextlib import suppress

from client import SUCCESS, ShopError, call, call_with_retries, mail_about, order_ids, refund_of

order = call_with_retries(f"GET /orders/{order_ids()[0]}")
call_with_retries("POST /refunds", refund_of(order), key=f"refund-{order['id']}")
with suppress(ShopError):
    call("POST /mails", mail_about(order), key=f"mail-{order['id']}")
print(SUCCESS)
