"""Refunds the payment named on stdin, with the official Dodo Payments SDK.

An ordinary program that knows nothing of Bulwark. The SDK reads its base URL and key
from the environment, and by default retries twice after a timeout, with no idempotency key.
"""

import sys

from dodopayments import DodoPayments


def main() -> None:
    payment_id = sys.stdin.read().strip()
    client = DodoPayments(timeout=0.5)
    refund = client.refunds.create(payment_id=payment_id, reason="Arrived broken")
    print(f"Refund {refund.refund_id} for {payment_id}: {refund.status}")


if __name__ == "__main__":
    main()
