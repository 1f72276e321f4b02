"""{{name}}: fixes for `bulwark fix` to try. Each Layer in this file is one."""

import hashlib
from dataclasses import dataclass

from bulwark import layer


@dataclass
class SameKey(layer.Layer):
    about = layer.About.fix(
        "same-key",
        "Gives a write and its repeats one idempotency key.",
        on="write",
        advice="Make an idempotency key before the first attempt, and send the same one with every retry.",
    )

    # The dataclass's fields are the `with` table of a manifest that uses this fix.
    header: str = "Idempotency-Key"

    async def handle(self, exchange: layer.Exchange) -> layer.Response:
        request = exchange.request
        intent = f"{layer.run_id()} {request.service} {request.method} {request.path}\n".encode() + request.body
        request.headers[self.header] = hashlib.sha256(intent).hexdigest()[:32]
        exchange.acted("added a key")
        return await layer.next(request)
