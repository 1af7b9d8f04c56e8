"""What a rank's own waiters are told when it leaves a group under them."""

from __future__ import annotations

from hangless.diagnosis import _text as text
from hangless.record._snapshot import Departure, Membership
from hangless.record._verdict import Cause, Verdict


def abandoned(rank: int, membership: Membership, departure: Departure) -> Verdict:
    where = f" at {text.line(departure.site)}" if departure.site else ""
    failure = departure.failure
    why = f", during {text.clean(failure.type, 60)}" if failure else ""
    message = text.compose(
        f"rank {rank} {departure.how} with its own calls still pending ({text.group(membership)})",
        [
            f"It left{where}{why}.",
            f"Last enqueued {text.operation(membership)}: {membership.issued}. "
            f"Last completed: {membership.completed}.",
            "Wait for all asynchronous work before leaving a group.",
        ][0 if where or why else 1 :],
    )
    return Verdict(Cause.ABORTED, (rank,), message)
