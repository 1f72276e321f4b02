"""Layers that probe the runtime. The tests build them with the example's, since a build is slow.

None says where it goes, so each is used only by name. They report through the answer, and through notes.
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from bulwark import layer


class Concurrent(layer.Layer):
    about = layer.About.fix("concurrent", "Sends three at once, and then one that it does not wait for.")

    async def handle(self, exchange: layer.Exchange) -> layer.Response:
        started = layer.now_ms()
        responses = await asyncio.gather(*(layer.next(exchange.request) for _ in range(3)))
        layer.note(f"three took {layer.now_ms() - started}")
        try:
            await layer.timeout_ms(20, layer.next(exchange.request))
        except TimeoutError:
            layer.note(f"gave up at {layer.now_ms() - started}")
        await layer.timeout_ms(600_000, layer.sleep_ms(100))
        layer.note(f"slept until {layer.now_ms() - started}")
        exchange.afterwards(self.later(exchange.request))
        return responses[0]

    async def later(self, request: layer.Request) -> None:
        await layer.sleep_ms(60_000)
        await layer.next(request)


class Shared(layer.Layer):
    about = layer.About.fix("shared", "Has a repeat wait for the first request, which is slow.")

    def start(self, setup: layer.Setup) -> None:
        self.body: asyncio.Future[bytes] | None = None

    async def handle(self, exchange: layer.Exchange) -> layer.Response:
        if self.body is None:
            self.body = asyncio.get_running_loop().create_future()
            await layer.sleep_ms(3_000)
            self.body.set_result(await (await layer.next(exchange.request)).read())
        return layer.Response(body=await self.body)

    async def on_outcome(self, outcome: layer.Outcome) -> layer.Outcome:
        return layer.Outcome(outcome.kind, f"{outcome.text} (shared)")


class Shouting(layer.Layer):
    about = layer.About.fault("shouting", "Changes a stream as it passes, after a read that times out.")

    async def handle(self, exchange: layer.Exchange) -> layer.Response:
        response = await layer.next(exchange.request)
        try:
            await layer.timeout_ms(30, response.read())
        except TimeoutError:
            exchange.acted("shouted")
        return layer.Response(body=self.shout(response), headers=response.headers)

    async def shout(self, response: layer.Response) -> AsyncIterator[bytes]:
        async for chunk in response.chunks():
            yield chunk.replace(b"Sorry", b"SORRY")


@dataclass
class Cutting(layer.Layer):
    about = layer.About.fault("cutting", "Breaks the connection: at once, or after some chunks.")
    chunks: int = field(default=0, metadata={"minimum": 0})

    async def handle(self, exchange: layer.Exchange) -> layer.Response:
        exchange.acted("cut")
        if self.chunks > 100:
            raise layer.ConfigError("/chunks", "no stream is that long")
        if self.chunks == 0:
            raise layer.Disconnected
        response = await layer.next(exchange.request)
        return layer.Response(body=self.cut(response), headers=response.headers)

    async def cut(self, response: layer.Response) -> AsyncIterator[bytes]:
        chunks = response.chunks()
        for _ in range(self.chunks):
            yield await anext(chunks)
        raise layer.Disconnected


@dataclass
class Escalating(layer.Layer):
    about = layer.About.fix("escalating", "Marks the task, stops the agent at a write, and hands it off.")
    allow: str = "request.method == 'GET'"

    def start(self, setup: layer.Setup) -> None:
        layer.check_expression(self.allow, ["request"], "/allow")
        self.bound = [endpoint.name for endpoint in setup.bound]

    async def on_task(self, task: str) -> str:
        return f"{task} Urgent."

    async def handle(self, exchange: layer.Exchange) -> layer.Response:
        if layer.evaluate(self.allow, request=exchange.request):
            return await layer.next(exchange.request)
        layer.stop("no refunds today")
        return layer.Response(403)

    async def on_outcome(self, outcome: layer.Outcome) -> layer.Outcome:
        side_call = await layer.next(layer.Request("billing", "GET", "/v1/charges"))
        return layer.Outcome("handed-off", f"{outcome.kind}; {self.bound}; {await side_call.json()}; {layer.run_id()}")


class Buggy(layer.Layer):
    about = layer.About.fault("buggy", "Raises.")

    async def handle(self, exchange: layer.Exchange) -> layer.Response:
        await layer.sleep_ms(1)
        raise KeyError("oops")
