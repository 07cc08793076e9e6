"""How a verdict other than `accepted` leaves the judge's inner loops."""

from kernelcup.model.run import Verdict


class Rejection(Exception):
    def __init__(self, verdict: Verdict, message: str, worker_lost: bool = False) -> None:
        super().__init__(message)
        self.verdict, self.message, self.worker_lost = verdict, message, worker_lost
