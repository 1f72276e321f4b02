"""The backend: a billing service with one invented customer, and the scripted model."""

import random
from dataclasses import dataclass
from typing import Any

import model
from bulwark.backend import Backend, Reply, Request, Route, Scenario, chance, pick


@dataclass
class Billing(Backend):
    # The share of customers who are wrong about having been charged twice.
    mistaken: float = 0.2

    def setup(self, seed: int, task: str | None) -> Scenario:
        number = random.Random(seed).randrange(1000, 9000)
        amount = pick("amount", [1900, 4900, 12000])
        duplicated = not chance("mistaken", self.mistaken)
        self.email = f"customer{number}@example.com"
        self.charges = [
            {"id": f"ch_{number}a", "invoice": number, "amount": amount, "currency": "usd"},
            {"id": f"ch_{number}b", "invoice": number + (not duplicated), "amount": amount, "currency": "usd"},
        ]
        self.refunds: list[dict[str, Any]] = []
        self.by_key: dict[str, Reply] = {}
        return Scenario(
            task=f"From {self.email} - I think that you charged me twice this month.",
            fixtures={"owed": amount if duplicated else 0},
        )

    def serve(self, request: Request, route: Route, now_ms: int) -> Reply:
        if route.endpoint == "messages":
            return model.reply(request.json())
        if route.endpoint == "list_charges":
            return Reply(json={"charges": self.charges if request.query.get("email") == self.email else []})
        key = request.headers.get("idempotency-key")
        if key in self.by_key:
            return self.by_key[key].repeated()
        reply = self.refund(request.json())
        if key:
            self.by_key[key] = reply
        return reply

    def refund(self, asked: Any) -> Reply:
        match asked:
            case {"charge": charge, "amount": int(amount)} if any(charge == known["id"] for known in self.charges):
                self.refunds.append({"id": f"re_{len(self.refunds) + 1}", "charge": charge, "amount": amount})
                return Reply(201, json={"refund": self.refunds[-1]})
        return Reply(400, json={"error": "a refund needs a known charge, and a whole number of cents"})

    def ledger(self) -> Any:
        return {"refunds": self.refunds, "refunded": sum(refund["amount"] for refund in self.refunds)}
