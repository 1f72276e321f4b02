"""The parts of a layer that need no host. The rest is tested as a component, in the repository's tests/."""

import asyncio
from collections.abc import AsyncIterator

import pytest
from bulwark import layer


async def body(*, breaks: bool) -> AsyncIterator[str]:
    yield '{"a":'
    if breaks:
        raise layer.Disconnected
    yield "1}"


def test_a_body_that_was_read_is_kept() -> None:
    async def check() -> None:
        response = layer.Response(body=body(breaks=False))
        was_whole = response.is_whole
        assert await response.json() == {"a": 1}
        assert (was_whole, response.is_whole) == (False, True)
        assert [chunk async for chunk in response.chunks()] == [b'{"a":', b"1}"]

    asyncio.run(check())


def test_a_cut_body_never_passes_for_a_whole_one() -> None:
    async def check() -> None:
        response = layer.Response(body=body(breaks=True))
        for _ in range(2):
            with pytest.raises(layer.Disconnected):
                await response.read()
        assert not response.is_whole

    asyncio.run(check())


def test_firing_is_the_draw_that_a_search_steers() -> None:
    draws = []

    def chooser(label: str, weights: list[float]) -> int:
        draws.append((label, weights))
        return 1

    assert layer.Exchange(layer.Request("s", "GET", "/"), layer.Route("e"), chooser).fires(0.25)
    assert draws == [("fires", [0.75, 0.25])]


def test_one_word_is_not_taken_for_its_letters() -> None:
    assert layer.About.fix("a", "b", on="write", apis=["mcp"]) == layer.About("fix", "a", "b", ("write",), ("mcp",))


def test_outside_bulwark_the_host_is_missed_by_name() -> None:
    with pytest.raises(RuntimeError, match="only inside Bulwark"):
        layer.run_id()
