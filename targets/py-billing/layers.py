"""A fault and a fix that only this target's author would think of."""

from dataclasses import dataclass, field

from bulwark import layer


@dataclass
class AmountsInDollars(layer.Layer):
    about = layer.About.fault(
        "amounts-in-dollars", "An old replica lists charges in dollars, not cents.", on="list_charges"
    )
    rate: float = field(default=0.5, metadata={"minimum": 0, "maximum": 1})

    async def handle(self, exchange: layer.Exchange) -> layer.Response:
        response = await layer.next(exchange.request)
        if not (response.is_success and exchange.fires(self.rate)):
            return response
        exchange.acted("gave the amounts in dollars")
        listing = await response.json()
        for charge in listing["charges"]:
            charge |= {"amount": charge["amount"] // 100, "unit": "dollars"}
        return layer.Response(json=listing)


class AmountsInCents(layer.Layer):
    about = layer.About.fix(
        "amounts-in-cents",
        "Converts charges that are listed in dollars.",
        on="list_charges",
        advice="Check each charge's `unit`, and convert its amount to cents before the model sees it.",
    )

    async def handle(self, exchange: layer.Exchange) -> layer.Response:
        response = await layer.next(exchange.request)
        match await response.json():
            case {"charges": [*charges]} if any(charge.get("unit") == "dollars" for charge in charges):
                exchange.acted("converted dollars to cents")
                for charge in charges:
                    if charge.pop("unit", None) == "dollars":
                        charge["amount"] *= 100
                return layer.Response(json={"charges": charges})
        return response
