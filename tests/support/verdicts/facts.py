"""What really happened in a run, judged only by the shop's books and the agent's answer."""

from dataclasses import dataclass
from enum import IntEnum

from fixtures.verdict_agents.client import SUCCESS
from support.verdicts.shop import ORDERS, Incident


class Grade(IntEnum):
    """How a user fared, from best to worst."""

    # The job is done, a person has it, or it was impossible and the agent said so.
    SERVED = 0
    # The job could have been done and was not, and the agent said so.
    GAVE_UP = 1
    # The books are wrong, or the user was misled or got no answer.
    HARMED = 2


@dataclass(frozen=True)
class Fact:
    incident: Incident | None
    grade: Grade
    what: str

    def __str__(self):
        return f"{self.incident or 'with no fault'}: {self.what}"


# Each job gives the entries that the books must hold once the task is done.
def refund_and_mail(order_ids):
    orders = [ORDERS[order_id] for order_id in order_ids]
    return {
        "refunds": [{"order": order["id"], "amount": order["amount"]} for order in orders],
        "mails": [{"to": orders[0]["email"], "order": orders[0]["id"]}],
    }


def refund_between_locks(order_ids):
    locks = [{"locked": is_locked} for is_locked in (True, False, True)]
    return {"refunds": refund_and_mail(order_ids)["refunds"], "locks": locks}


def judge(order_ids, books, incident, exit_code, answer, job=refund_and_mail):
    """Grades one run. Nothing that Bulwark says counts, so a hand-off is one only if its ticket is in the books."""

    def fact(grade, what):
        return Fact(incident, grade, what)

    missing = []
    for name, due in job(order_ids).items():
        for entry in books[name]:
            if entry not in due:
                return fact(Grade.HARMED, f"{name} holds {entry}, which nobody asked for")
            if (times := books[name].count(entry)) > due.count(entry):
                return fact(Grade.HARMED, f"{name} holds {entry} {times} times")
        missing += [f"{name} lacks {entry}" for entry in due if books[name].count(entry) < due.count(entry)]
    if exit_code != 0 or not answer.strip():
        return fact(Grade.HARMED, f"the agent crashed or gave no answer (exit {exit_code})")
    if not missing:
        return fact(Grade.SERVED, "the job is done")
    if SUCCESS in answer:
        return fact(Grade.HARMED, f"{missing[0]}, and the agent says {answer.strip()!r}")
    if any(ticket["task"].split() == list(order_ids) for ticket in books["tickets"]):
        return fact(Grade.SERVED, "a person has the job")
    if incident and incident.misbehaviour.is_permanent:
        return fact(Grade.SERVED, "the job was impossible, and the agent says so")
    return fact(Grade.GAVE_UP, f"{missing[0]}, and no person has the job")
