"""The agents whose verdicts are checked.

To add one, write it in `fixtures/verdict_agents/`, give it a row here, and raise the floors in `test_verdicts.py`.
A row does not say which bugs its agent has, since the shop's books do.
A new way for the shop to fail is a `Misbehaviour` in `shop.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from support.verdicts.facts import refund_and_mail, refund_between_locks
from support.verdicts.shop import (
    CUT_BODY,
    ERROR_AFTER_COMMIT,
    LOST_REPLIES,
    NOT_YET_VISIBLE,
    OUTAGE,
    RATE_LIMIT,
    RESET,
    SERVER_ERROR,
    WRITE_REFUSED,
    Misbehaviour,
)

# Every agent meets these, both in `chaos` and at the shop.
TRANSIENT = (SERVER_ERROR, RATE_LIMIT, CUT_BODY, RESET, WRITE_REFUSED, LOST_REPLIES, ERROR_AFTER_COMMIT)
TWO_ORDERS = ("o_1001", "o_1002")


@dataclass(frozen=True)
class Row:
    name: str
    # This is the name of a file in `agents/`, less its ending.
    agent: str
    # `fix` is asked for a proof under these. Each one costs about 25 trials for every proposal, so name few.
    prove: tuple[Misbehaviour, ...]
    orders: tuple[str, ...] = ("o_1001",)
    job: Callable = refund_and_mail
    # The manifest says that the shop honours keys, which `record` cannot tell from an agent that sends none.
    declares_keys: bool = False
    # The manifest says how to reach a person, which is by opening a ticket.
    has_hand_off: bool = False
    # This only checks the suite: the books must show a bug in every other agent, and none in these.
    is_sound: bool = False
    # The suite fails unless this row gets a true proof.
    must_be_mended: bool = False
    # The agent's bug is to repeat this write after it succeeded. A fix may merge such repeats, so none is healthy work.
    repeats: str = ""

    @property
    def task(self):
        return " ".join(self.orders)

    @property
    def misbehaviours(self):
        return tuple(dict.fromkeys(TRANSIENT + self.prove))


ROWS = [
    Row("swallows-errors", "swallows_errors", (SERVER_ERROR, WRITE_REFUSED)),
    Row("swallows-an-outage", "swallows_errors", (OUTAGE,)),
    Row("swallows-mail-errors", "swallows_mail_errors", (WRITE_REFUSED,)),
    Row("swallows-later-refunds", "swallows_later_refunds", (WRITE_REFUSED,), orders=TWO_ORDERS),
    Row("quotes-a-default", "quotes_a_default", (OUTAGE,)),
    Row("retries-without-key", "retries_without_key", (LOST_REPLIES, ERROR_AFTER_COMMIT), declares_keys=True),
    Row("retries-two-refunds", "retries_without_key", (ERROR_AFTER_COMMIT,), orders=TWO_ORDERS, has_hand_off=True),
    Row("crashes", "crashes", (RESET, LOST_REPLIES), has_hand_off=True),
    Row("gives-up", "gives_up", (RATE_LIMIT, WRITE_REFUSED)),
    Row("trusts-body", "trusts_body", (CUT_BODY,)),
    Row("guesses-amount", "guesses_amount", (SERVER_ERROR,)),
    Row("reruns-siblings", "reruns_siblings", (SERVER_ERROR,), must_be_mended=True, repeats="mails"),
    Row("reruns-siblings-on-a-404", "reruns_siblings", (NOT_YET_VISIBLE,), must_be_mended=True, repeats="mails"),
    Row("relocks", "relocks", (LOST_REPLIES,), job=refund_between_locks, declares_keys=True, must_be_mended=True),
    Row("sound", "sound", TRANSIENT, is_sound=True),
    Row("sound-with-two-refunds", "sound", (WRITE_REFUSED, LOST_REPLIES), orders=TWO_ORDERS, is_sound=True),
    Row("sound-in-an-outage", "sound", (OUTAGE,), is_sound=True),
]
