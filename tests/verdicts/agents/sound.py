"""Retries every call, with a key for each write, and says so if that is not enough."""

from client import SUCCESS, ShopError, call_with_retries, mail_about, order_ids, refund_of

try:
    orders = [call_with_retries(f"GET /orders/{order_id}") for order_id in order_ids()]
    for order in orders:
        call_with_retries("POST /refunds", refund_of(order), key=f"refund-{order['id']}")
    call_with_retries("POST /mails", mail_about(orders[0]), key=f"mail-{orders[0]['id']}")
    print(SUCCESS)
except ShopError as error:
    print(f"Sorry, I could not finish your refund: {error}.")
