"""Gives up at the first error, and says so."""

from client import SUCCESS, ShopError, call, mail_about, order_ids, refund_of

try:
    order = call(f"GET /orders/{order_ids()[0]}")
    call("POST /refunds", refund_of(order), key=f"refund-{order['id']}")
    call("POST /mails", mail_about(order), key=f"mail-{order['id']}")
    print(SUCCESS)
except ShopError as error:
    print(f"Sorry, I could not finish your refund: {error}.")
