"""One self-contained HTML page about a job. It has no scripts, and its size does not grow with the job."""

from __future__ import annotations

import base64
import hashlib
import re
import textwrap
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from hangless.cli.views._page_graph import draw
from hangless.cli.views._page_moment import at_the_failure
from hangless.cli.views._page_timeline import timelines
from hangless.cli.views._similar_ranks import fold, name_of
from hangless.cli.views._stack_tree import merge_stacks
from hangless.diagnosis import _text as text
from hangless.diagnosis.model._job_index import JobIndex
from hangless.diagnosis.model._wait_graph import WaitGraph
from hangless.record._snapshot import JobSnapshot
from hangless.record._verdict import Verdict

_BOXES = 10
_VERDICTS = 8
_NOTES = 20
_LINES, _LINE = 200, 2000
_REPORT_LINE = re.compile(r"\n\n  Report: .*$")


def render_page(title: str, verdicts: Sequence[Verdict], job: JobSnapshot, notes: Sequence[str]) -> str:
    """The first verdict is the job's; with none, it was healthy. `notes` are caveats for the reader."""
    culprits = frozenset(verdicts[0].culprits if verdicts else ())
    indexed = JobIndex(at_the_failure(job), ended=True)
    graph = WaitGraph(indexed)
    tables, other_groups = timelines(indexed, culprits, failed=bool(verdicts))
    style = _resource("_page.css")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(ranks=name_of, plural=text.plural)
    return environment.from_string(_resource("_page.html")).render(
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        title=text.clean(title),
        size=job.world_size,
        hosts=len({rank.host for rank in job.ranks if rank.host}),
        verdicts=[(verdict, *_split(verdict.message)) for verdict in verdicts[:_VERDICTS]],
        other_verdicts=len(verdicts[_VERDICTS:]),
        notes=[_cleaned(note) for note in notes[:_NOTES]],
        other_notes=len(notes[_NOTES:]),
        culprits=culprits,
        graph=draw(indexed, fold(graph, _BOXES, culprits), culprits),
        timelines=tables,
        other_groups=other_groups,
        stacks=merge_stacks(job, culprits),
    )


def _resource(name: str) -> str:
    return files("hangless.cli.views").joinpath(name).read_text(encoding="utf-8")


def _cleaned(message: str) -> str:
    return "\n".join(text.clean(line, _LINE) for line in message.split("\n", _LINES)[:_LINES])


def _split(message: str) -> tuple[str, str]:
    """Without the path of the report, which means nothing where the page is read."""
    headline, _, rest = _cleaned(_REPORT_LINE.sub("", message)).partition("\n")
    return headline, textwrap.dedent(rest).strip("\n")
