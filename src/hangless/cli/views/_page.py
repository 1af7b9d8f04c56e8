"""One self-contained HTML page about a job. It has no scripts, and its size does not grow with the job."""

from __future__ import annotations

import base64
import hashlib
import re
import textwrap
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from hangless.cli.views._page_graph import draw_graph
from hangless.cli.views._page_moment import rewind_to_failure
from hangless.cli.views._page_timeline import timelines
from hangless.cli.views._similar_ranks import cluster_ranks, short_name
from hangless.cli.views._stack_tree import merge_stacks
from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Verdict

_MAX_BOXES = 10
_MAX_VERDICTS = 8
_MAX_NOTES = 20
_MAX_LINES = 200
_MAX_LINE_LENGTH = 2000
_REPORT_LINE = re.compile(r"\n\n  Report: .*$")


def render_page(title: str, verdicts: Sequence[Verdict], job: JobSnapshot, notes: Sequence[str]) -> str:
    """Return the page's HTML.

    The first of `verdicts` is the job's; with none, the job was healthy. `notes` are caveats for the reader.
    """
    culprits = frozenset(verdicts[0].culprits if verdicts else ())
    indexed = JobIndex(rewind_to_failure(job), ended=True)
    graph = WaitGraph(indexed)
    tables, other_groups = timelines(indexed, culprits, failed=bool(verdicts))
    style = _resource("_page.css")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(ranks=short_name, plural=text.plural)
    return environment.from_string(_resource("_page.html")).render(
        style=style,
        # The page's content security policy allows this one style sheet, by its hash, and nothing else.
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        title=text.clean(title),
        size=job.world_size,
        hosts=len({rank.host for rank in job.ranks if rank.host}),
        verdicts=[(verdict, *_headline_and_body(verdict.message)) for verdict in verdicts[:_MAX_VERDICTS]],
        other_verdicts=len(verdicts[_MAX_VERDICTS:]),
        notes=[_cleaned(note) for note in notes[:_MAX_NOTES]],
        other_notes=len(notes[_MAX_NOTES:]),
        culprits=culprits,
        graph=draw_graph(indexed, cluster_ranks(graph, _MAX_BOXES, culprits), culprits),
        timelines=tables,
        other_groups=other_groups,
        stacks=merge_stacks(job, culprits),
    )


def _resource(name: str) -> str:
    return files("hangless.cli.views").joinpath(name).read_text(encoding="utf-8")


def _cleaned(message: str) -> str:
    """Escape the control characters in a message, and cut it to a bounded size."""
    return "\n".join(
        text.clean(line, _MAX_LINE_LENGTH) for line in message.split("\n", _MAX_LINES)[:_MAX_LINES]
    )


def _headline_and_body(message: str) -> tuple[str, str]:
    """Split a verdict's message, and drop the report's path, which means nothing where the page is read."""
    headline, _, rest = _cleaned(_REPORT_LINE.sub("", message)).partition("\n")
    return headline, textwrap.dedent(rest).strip("\n")
