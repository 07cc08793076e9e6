"""What checking a task found."""

from msgspec import Struct
from msgspec.structs import replace

from kernelcup.model.failure import Failure
from kernelcup.model.run import Verdict
from kernelcup.model.task import Params
from kernelcup.protocol.jobs import Finding


class Soundness(Struct, frozen=True):
    task: str
    device: str
    findings: list[Finding] = []
    failure: Failure | None = None
    """Why the check could not be finished."""
    notes: list[str] = []
    """What was left unchecked."""

    @property
    def flaws(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.passed]

    @property
    def is_sound(self) -> bool:
        return self.failure is None and not self.flaws

    def with_entry(self, role: str, failure: Failure | None, first_case: Params) -> "Soundness":
        """Adds a finding on how one of the task's own entries fared."""
        if failure and failure.verdict is Verdict.JUDGE_ERROR:
            return replace(self, failure=failure)
        if failure and failure.verdict is Verdict.UNSUPPORTED:
            reason = failure.message.partition("\n")[0]
            return replace(self, notes=[*self.notes, f"The {role} was not checked here. {reason}"])
        params = failure.case.params if failure and failure.case else first_case
        detail = f"{failure.verdict}. {failure.message}" if failure else ""
        finding = Finding(params, f"the {role} is accepted", failure is None, detail)
        return replace(self, findings=[*self.findings, finding])
