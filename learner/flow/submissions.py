"""Prompts that users add to a live run. One is accepted once the journal has it."""

import structlog

from common.connection import BLOCK_MS
from common.errors import InputError
from common.messages import BadMessage, Receipt, Submission, decode, encode
from learner.data.training import TrainingData
from learner.flow.lease import Lease
from learner.flow.ledger import Submitted
from learner.flow.state import State

log = structlog.get_logger()

_RECEIPT_S = 300


class Submissions:
    def __init__(self, lease: Lease, state: State, data: TrainingData) -> None:
        self._lease, self._state, self._data = lease, state, data

    def answer(self) -> None:
        """Answer one submission. One that Redis loses gets no receipt, so its client sends it again."""
        keys = self._lease.keys
        reply = self._lease.connection.call(lambda r: r.blpop([keys.submissions], BLOCK_MS / 1000))
        if reply is None:
            return
        try:
            submission = decode(reply[1], Submission)
        except BadMessage as error:
            log.warning("a submission cannot be read", error=str(error))
            return
        receipt = encode(self._accept(submission))
        self._lease.write(("SET", keys.receipt(submission.id), receipt, "EX", _RECEIPT_S))

    def _accept(self, submission: Submission) -> Receipt:
        ledger = self._state.ledger
        limit = ledger.config.data.max_submitted
        if not ledger.config.data.submitted:
            return Receipt(refusal="This run takes no submitted prompts. Start it with data.submitted=true.")
        if submission.id in ledger.receipts:
            return Receipt()
        if len(submission.rows) > limit:
            return Receipt(
                refusal=f"{len(submission.rows)} prompts at once are over data.max_submitted ({limit})."
            )
        if len(ledger.submitted) + len(submission.rows) > limit:
            waiting = f"{len(ledger.submitted)} prompts wait, and data.max_submitted is {limit}"
            return Receipt(refusal=f"The queue is full: {waiting}. Try again later.", full=True)
        prompts = []
        for origin, row in submission.rows:
            try:
                prompts.append(self._data.prepare(row, origin))
            except InputError as error:
                return Receipt(refusal=str(error))
        if ledger.version == ledger.config.learner.steps:
            return Receipt(refusal="The run has taken its last step.")
        self._state.commit(Submitted(id=submission.id, prompts=prompts))
        log.info("prompts accepted", prompts=len(prompts), waiting=len(ledger.submitted))
        return Receipt()
