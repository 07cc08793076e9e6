"""`rejudge` judges an author's source once. This gives the judgement to each submission of that source."""

from kernelcup.model.options import Choices
from kernelcup.model.run import Run, Verdict
from kernelcup.model.submission import name_key
from kernelcup.results.scoring import lent_run
from kernelcup.results.store import REJUDGEABLE, Store, Summary


def share_judgement(store: Store, run: Run, began: str) -> None:
    """A run judged since `began` replaces each twin's judgement. An older run goes to twins that lack one."""
    if not run.verdict.is_judgement:
        return

    def is_current(other: Summary) -> bool:
        is_same_judge = (other.task_version, other.device) == (run.task_version, run.environment.device)
        if not is_same_judge or not Verdict(other.verdict).is_judgement:
            return False
        is_same_board = not other.ranked or other.timing_method == run.environment.timing_method
        return other.created >= run.created or (run.created < began and is_same_board)

    where = f"(digest, task, +author_key) = (:digest, :task, :author) AND NOT altered AND {REJUDGEABLE}"
    with store.transaction():
        twins = store.select(where, digest=run.entry.digest, task=run.task, author=name_key(run.author))
        current = {other.submission for other in twins if is_current(other)}
        lacking = {other.submission: other.id for other in twins if other.submission not in current}
        for run_id in lacking.values():
            store.save(lent_run(run, store.load(run_id).as_submission(), Choices()))
