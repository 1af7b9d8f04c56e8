"""The HTML page, as Chromium shows it."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from jobs import all_reduce, caught
from msgspec.structs import replace
from page_browser import LIMIT, Browser, find_chromium

from hangless.cli.views._page import render_page
from hangless.diagnosis._diagnose import diagnose
from hangless.record._reader import open_ledger
from hangless.record._report import read_report
from hangless.record._snapshot import (
    Departure,
    Failure,
    Frame,
    JobSnapshot,
    Kind,
    Membership,
    Operation,
    RankSnapshot,
    Site,
    Stacks,
    State,
    Thread,
)
from hangless.record._verdict import Cause, Verdict

STEP = Site("train.py", 88, "step")
SAVE = Site("checkpoint.py", 17, "save")
HOSTILE = (
    "</title></pre></style>\"'><img src=x onerror=hit=1><script>hit=1</script>{{7*7}}\x1b[31m\u202e\ud800"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not find_chromium():
        (pytest.fail if os.getenv("CI") else pytest.skip)("needs chromium on PATH")
    with contextlib.closing(Browser(tmp_path_factory.mktemp("browser"))) as browser:
        browser.start()
        yield browser


def job_of(size, last_call, site_of=lambda rank, seq: STEP):
    """After 20 reductions each rank makes `last_call(rank)`: some fields of an operation, or None."""
    members = tuple(range(size))

    def rank(number):
        calls = [
            Operation(seq, "w", seq, Kind.ALL_REDUCE, State.DONE, site_of(number, seq), issued_at=seq)
            for seq in range(1 if size < 100 else 19, 21)
        ]
        if (fields := last_call(number)) is not None:
            times = {"issued_at": 30.0, "blocked_at": 99.0, "waited": 69.0, "timeout": 60.0}
            calls.append(
                replace(Operation(21, "w", 21, Kind.ALL_REDUCE, site=STEP, waiters=1, **times), **fields)
            )
        has_last_collective = fields is not None and calls[-1].kind is not Kind.RECV
        issued = 21 if has_last_collective else 20
        view = Membership("w", "world", members, issued=issued, completed=20)
        here = calls[-1].site if fields is not None else Site("data.py", 5, "load")
        frames = Frame("train.py", 120, "main"), Frame(here.file, here.line, here.function)
        stacks = Stacks(99.0, (Thread("MainThread", frames),), complete=True)
        return RankSnapshot(
            number, f"node{number // 8}", 1, True, 30.0, 99.0, (view,), tuple(calls), stacks=stacks
        )

    return JobSnapshot(size, 100.0, tuple(map(rank, members)))


def show(browser, job, verdicts=None, title="job", notes=()):
    """Open the job's page, and check what holds for every page: it is small, styled and self-contained."""
    verdicts = [finding.verdict for finding in diagnose(job)] if verdicts is None else verdicts
    page = render_page(title, verdicts, job, notes)
    browser.open(page)
    assert len(page) < 40_000
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert browser.each("body", "getComputedStyle(e).maxWidth") != ["none"], "the style sheet was refused"
    assert len(browser.events("Network.requestWillBeSent")) == 1
    assert not browser.events("Log.entryAdded")


def arrows(browser):
    return browser.each(".drawing path", "e.textContent")


@pytest.mark.parametrize("size", [4, 4096])
@pytest.mark.parametrize(
    ("cause", "odd_call", "edges", "cell", "frame"),
    [
        ("mismatch", {"kind": Kind.BARRIER, "site": SAVE}, ["{} ≠ rank 2", "rank 2 ≠ {}"], "odd", "save"),
        (
            "deadlock",
            {"kind": Kind.RECV, "peer": 0, "site": SAVE},
            ["{} → rank 2", "rank 2 → {}"],
            "missing",
            "save",
        ),
        ("absent", None, ["{} → rank 2"], "missing", "load"),
    ],
    ids=["mismatch", "deadlock", "absent"],
)
def test_a_fault_fits_a_screen_at_any_width(browser, size, cause, odd_call, edges, cell, frame):
    show(browser, job_of(size, lambda rank: odd_call if rank == 2 else {}))
    others = "ranks 0-1, 3" if size == 4 else "ranks 0-1, 3-4095"
    assert browser.each("h1 .cause") == [cause]
    assert browser.each(".box b") == [others, "rank 2"]
    assert browser.each(".box.culprit b") == ["rank 2"]
    assert arrows(browser) == [edge.format(others) for edge in edges]
    assert browser.each(".divergence b") == ["21"]
    assert browser.each(f"td.{cell}", "e.parentNode.firstElementChild.innerText") == ["rank 2"]
    assert browser.each(".branch b") == [f"ranks 0-{size - 1}", "rank 2", others]
    assert frame in browser.each(".branch.culprit")[0]
    assert browser.evaluate("document.body.scrollHeight") < 1300


def test_ranks_that_all_differ_are_still_folded(browser):
    def own_call(rank):
        return {"kind": Kind.RECV, "peer": (rank + 1) % 4096, "site": Site("train.py", rank, "step")}

    show(browser, job_of(4096, own_call, lambda rank, seq: Site("train.py", rank % 50, "step")))
    assert "waiting for each other" in browser.each(".box")[0]
    assert arrows(browser) == ["ranks 0-4095 → ranks 0-4095"]
    assert browser.evaluate("document.body.scrollHeight") < 2400


def test_an_early_divergence_of_lines_is_kept_in_view(browser):
    job = job_of(4, lambda rank: None if rank == 2 else {}, lambda *at: SAVE if at == (2, 5) else STEP)
    show(browser, job)
    assert browser.each("#timeline th b") == ["3", "4", "5", "6", "20", "21"]
    assert browser.each(".divergence b") == ["5"]
    assert "checkpoint.py:17" in browser.each("td.odd")[0]


@pytest.mark.parametrize(
    "job",
    [
        JobSnapshot(0, 0.0),
        JobSnapshot(3, 0.0),
        JobSnapshot(
            2, 0.0, (RankSnapshot(7, operations=(Operation(0, "unknown", 3, Kind.RECV, waiters=1),)),)
        ),
        JobSnapshot(2, 0.0, (RankSnapshot(0, "", 0, True, 0, 0, (Membership("w", "", ()),)),)),
        job_of(4, lambda rank: {} if rank else None),
    ],
    ids=["empty", "no ranks", "no groups", "no members", "healthy"],
)
def test_a_sparse_or_healthy_job_has_a_page(browser, job):
    show(browser, job, [], notes=["Little is known."])
    assert browser.each("h1") == ["No fault was found"]
    assert browser.each("#notes li") == ["Little is known."]
    assert not browser.each(".culprit, .divergence")


def test_text_from_a_job_stays_text(browser):
    def marked(word):
        return f"<i>{word}{HOSTILE}"

    site = Site(marked("x"), 1, marked("function"))
    frames = (Frame(marked("x"), 1, marked("frame")),)
    job = job_of(3, lambda rank: {"site": site, "dtype": marked("dtype")} if rank else None)
    stacks = Stacks(0.0, (Thread("main", frames), Thread(marked("thread"), frames)))
    views = (replace(job.ranks[0].groups[0], description=marked("group")),)
    left = Departure(1.0, marked("how"), site, Failure(marked("type"), marked("x"), frames))
    first = replace(job.ranks[0], host=marked("x"), groups=views, stacks=stacks, left=left)
    verdicts = [Verdict(Cause.RAISED, (0,), f"{marked(word)}\n\n{marked('body')}") for word in ("one", "two")]
    notes = [marked("note"), "x" * 100_000]
    show(browser, replace(job, ranks=(first, *job.ranks[1:])), verdicts, marked("title"), notes)
    assert not browser.each("i, img, script, [onerror]")
    assert browser.evaluate("typeof hit") == "undefined"
    [shown] = browser.each("body", "e.textContent")
    for word in (
        "title",
        "one",
        "two",
        "body",
        "note",
        "function",
        "dtype",
        "group",
        "frame",
        "thread",
        "type",
    ):
        assert f"<i>{word}</title>" in shown
    assert "{{7*7}}" in shown
    assert not {"\x1b", "\u202e"} & set(shown)


def test_the_policy_would_stop_markup_that_slipped_through(browser):
    page = render_page("job", [], JobSnapshot(0, 0.0), [])
    browser.open(page.replace("</body>", "<script>hit=1</script></body>"))
    assert browser.evaluate("typeof hit") == "undefined"


def wrong_receive(rank):
    all_reduce()
    if rank == 2:
        return caught(dist.recv, torch.ones(8), 0)
    return caught(all_reduce)


def test_a_real_report_and_its_ledgers_show_the_same_waits(browser, jobs):
    jobs.run(wrong_receive, 3)
    [path] = jobs.folder.glob("*/report.json")
    report = read_report(path)
    ranks = []
    for ledger in map(open_ledger, jobs.folder.glob("*/*.ledger")):
        with contextlib.closing(ledger):
            ranks.append(ledger.snapshot(10))
    for job in (report.snapshot, JobSnapshot(3, 0.0, tuple(ranks))):
        show(browser, job, [report.verdict])
        assert arrows(browser) == ["ranks 0-1 → rank 2", "rank 2 → ranks 0-1"]
        assert "rank 2 did not make this call" in browser.each("#timeline h3")[0]
        assert str(jobs.folder) not in browser.each("body")[0]


def test_a_page_needs_no_torch():
    program = (
        "import sys, hangless.cli.views._page, hangless.cli.status._status; sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=LIMIT)
