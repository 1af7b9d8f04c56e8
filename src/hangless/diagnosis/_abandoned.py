"""The verdict for a rank's own pending calls, when it leaves their group without waiting for them."""

from __future__ import annotations

from hangless.diagnosis import _text as text
from hangless.record._snapshot import Departure, Membership
from hangless.record._verdict import Cause, Verdict


def abandoned(rank: int, membership: Membership, departure: Departure) -> Verdict:
    """This verdict stays on its rank. The other members learn of the departure from the diagnosis."""
    where = f" at {text.line(departure.site)}" if departure.site else ""
    why = f", during {text.clean(departure.failure.type, 60)}" if departure.failure else ""
    details = [f"It left{where}{why}."] if where or why else []
    details += [
        f"Last enqueued {text.operation(membership)}: {membership.issued}. "
        f"Last completed: {membership.completed}.",
        "Wait for all asynchronous work before leaving a group.",
    ]
    message = text.compose(
        f"{text.ranks([rank])} {departure.how} with its own calls still pending ({text.group(membership)})",
        details,
    )
    return Verdict(Cause.ABORTED, (rank,), message)
