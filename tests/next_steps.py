"""Checks that a message ends by telling its reader what to do."""

import re

# A next step is an order that begins with one of these. Add a verb when a new message needs it.
_VERBS = (
    "add|call|check|compare|create|destroy|drain|find|fix|give|keep|look|make|pair|pass|raise|read|"
    "receive|run|send|set|start|use|wait|wrap|every rank must"
)
_ORDER = re.compile(rf"(?:(?:if|to|for|unless) .*, )?(?:{_VERBS}) ", re.IGNORECASE)
_END_OF_SENTENCE = re.compile(r"(?<=\.) (?=[A-Z])")


def assert_ends_with_next_step(message):
    """The last line must end with an order, or with an order and its reason.

    An order may follow a condition, as in "If it is slow, wrap it".
    """
    last_line = message.partition("\n\n  Report: ")[0].strip().splitlines()[-1].strip()
    sentences = _END_OF_SENTENCE.split(last_line)[-2:]
    assert any(map(_ORDER.match, sentences)), f"this does not end with a next step:\n{message}"
