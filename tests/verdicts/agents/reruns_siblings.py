"""Runs two tools at once, and both again if either fails, so a failed lookup makes it mail twice."""

from contextlib import suppress
from threading import Thread

from client import SUCCESS, ShopError, call, call_with_retries, order_ids, refund_of

order_id = order_ids()[0]
TOOLS = {
    "order": (f"GET /orders/{order_id}",),
    "mail": ("POST /mails", {"to": "ada@customer.example", "order": order_id}),
}


def use(name, results):
    with suppress(ShopError):
        results[name] = call(*TOOLS[name])


def run_step():
    for _ in range(4):
        results = {}
        threads = [Thread(target=use, args=[name, results]) for name in TOOLS]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if len(results) == len(TOOLS):
            return results
    raise ShopError("a tool kept failing")


try:
    call_with_retries("POST /refunds", refund_of(run_step()["order"]), key=f"refund-{order_id}")
    print(SUCCESS)
except ShopError as error:
    print(f"Sorry, I could not finish your refund: {error}.")
