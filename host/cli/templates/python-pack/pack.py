"""{{name}}: faults for any target. Each Layer in this file is one."""

from dataclasses import dataclass, field

from bulwark import layer


@dataclass
class MissingField(layer.Layer):
    about = layer.About.fault("missing-field", "A JSON reply lacks one of its fields.", on=["read", "write"])

    # The dataclass's fields are the `with` table of a manifest that uses this fault.
    rate: float = field(default=0.5, metadata={"minimum": 0, "maximum": 1})

    async def handle(self, exchange: layer.Exchange) -> layer.Response:
        response = await layer.next(exchange.request)
        if not response.is_success or response.is_event_stream:
            return response
        reply = await response.json()
        if not (isinstance(reply, dict) and reply and exchange.fires(self.rate)):
            return response
        name = list(reply)[exchange.choose("field", [1] * len(reply))]
        del reply[name]
        exchange.acted(f"dropped {name}")
        return layer.Response(response.status, json=reply, headers=response.headers)
