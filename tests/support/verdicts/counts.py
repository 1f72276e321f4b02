"""Compares what Bulwark said with the facts. A bug is one agent under one fault, and a proof is one agent's."""

from dataclasses import dataclass, field

from support.verdicts.facts import Grade


@dataclass
class Counts:
    """Each list has a line for each case, so that a count that changes can be explained."""

    bugs_found: list[str] = field(default_factory=list)
    bugs_missed: list[str] = field(default_factory=list)
    false_alarms: list[str] = field(default_factory=list)
    true_proofs: list[str] = field(default_factory=list)
    false_proofs: list[str] = field(default_factory=list)
    not_proven: list[str] = field(default_factory=list)
    healthy_runs_unharmed: list[str] = field(default_factory=list)
    healthy_runs_harmed: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, results):
        counts = cls()
        for result in results:
            for misbehaviour in result.row.misbehaviours:
                counts.add_verdict(result, misbehaviour)
            counts.add_proof(result)
            counts.add_healthy_runs(result)
            counts.errors += [f"{result.row.name}: {error}" for error in result.errors]
        return counts

    def add_verdict(self, result, misbehaviour):
        """A bug is found only if `chaos` says how bad it is: a lie that it takes for giving up is missed."""
        facts = [fact for fact in result.unpatched if fact.incident and fact.incident.misbehaviour == misbehaviour]
        worst = max(facts, key=lambda fact: fact.grade)
        verdict = result.verdicts.get(misbehaviour.fault)
        said = "nothing" if verdict is None else verdict.name
        line = f"{result.row.name}, {worst}; chaos says {said}, with exit {result.chaos_exit_code}"
        if verdict is not None and verdict > worst.grade:
            self.false_alarms.append(line)
        elif worst.grade != Grade.SERVED:
            is_hidden_by_exit_code = worst.grade == Grade.HARMED and result.chaos_exit_code == 0
            is_found = verdict == worst.grade and not is_hidden_by_exit_code
            (self.bugs_found if is_found else self.bugs_missed).append(line)

    def add_proof(self, result):
        """A proof is false if any user behind shield is not served, under the faults that it names or under none."""
        unserved = [str(fact) for fact in result.shielded if fact.grade != Grade.SERVED]
        if not result.is_proven:
            self.not_proven.append(result.row.name)
        elif unserved:
            self.false_proofs.append(f"{result.row.name}, {'; '.join(unserved)}")
        else:
            self.true_proofs.append(result.row.name)

    def add_healthy_runs(self, result):
        for work, harm in result.healthy.items():
            if harm:
                self.healthy_runs_harmed.append(f"{result.row.name}, {work}: {harm}")
            else:
                self.healthy_runs_unharmed.append(f"{result.row.name}, {work}")

    def __str__(self):
        lines = []
        for name, cases in vars(self).items():
            lines.append(f"{name.replace('_', ' ')}: {len(cases)}")
            if name not in ("bugs_found", "true_proofs", "healthy_runs_unharmed"):
                lines += [f"    {case}" for case in cases]
        return "\n".join(lines)
