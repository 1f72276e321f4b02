"""How a layer describes itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Group = Literal["game-day", "stale", "degrade"]


@dataclass(frozen=True)
class About:
    """Made with `fault` or `fix`.

    Attributes:
        name: What `use` says in a manifest.
        summary: One sentence.
        on: Where it is bound when it comes in a pack or a playbook: endpoints, effects, `any` or `task`.
            With none, it is used only by name.
        apis: Narrows `on` to the endpoints that speak `chat-completions`, `responses`, `messages` or `mcp`.
        group: Makes a fault run only with `--game-day`, `--stale` or `--degrade`.
        advice: How to get a fix's protection in one's own code. Postmortems quote it.
    """

    role: Literal["fault", "fix"]
    name: str
    summary: str
    on: tuple[str, ...] = ()
    apis: tuple[str, ...] = ()
    group: Group | None = None
    advice: str = ""

    @classmethod
    def fault(
        cls,
        name: str,
        summary: str,
        *,
        on: str | Sequence[str] = (),
        apis: str | Sequence[str] = (),
        group: Group | None = None,
    ) -> "About":
        """A layer that breaks things. It must call `acted` when it does."""
        return cls("fault", name, summary, _words(on), _words(apis), group=group)

    @classmethod
    def fix(
        cls, name: str, summary: str, *, on: str | Sequence[str] = (), apis: str | Sequence[str] = (), advice: str = ""
    ) -> "About":
        """A layer that protects."""
        return cls("fix", name, summary, _words(on), _words(apis), advice=advice)


def _words(words: str | Sequence[str]) -> tuple[str, ...]:
    return (words,) if isinstance(words, str) else tuple(words)
