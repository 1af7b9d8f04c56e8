"""Reads the fenced blocks of the docs, and ties each to the test that covers it."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
# Every page, by its path from the root of the repository.
PAGES = {
    path.relative_to(ROOT).as_posix(): path
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
# Torchrun also takes its options from variables. These replace its fixed port with a free one on loopback.
ANY_PORT = {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "127.0.0.1:0", "PET_LOCAL_ADDR": "127.0.0.1"}
# Seconds after which a shell command is killed. It is below pytest's own limit, so that nothing is left.
_SHELL_TIMEOUT = 100
_FENCE = re.compile(r"(?P<margin>[\s>]*?(?:[-*] |\d+\. )? *)(?P<fence>`{3,}|~{3,})(?P<language>[^`]*)")


@dataclass(frozen=True)
class Block:
    """One fenced block of a page: code, a command line or a sample of output."""

    page: str
    line: int
    """That of its opening fence."""
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def run(self, **names):
        """Returns its names afterwards. Tracebacks and verdicts give the page's own lines."""
        assert self.language == "python"
        exec(compile("\n" * self.line + self.text, str(PAGES[self.page]), "exec"), names)
        return names


def parse(page, markdown):
    """The fenced blocks of a page, also those inside lists and quotations."""
    blocks = []
    opening = None
    for number, line in enumerate(markdown.splitlines(), 1):
        if opening is None:
            opening = _FENCE.fullmatch(line)
            start = number
            text = ""
        elif re.fullmatch(rf"[\s>]*{opening['fence']}+\s*", line):
            blocks.append(Block(page, start, opening["language"].strip(), text))
            opening = None
        else:
            text += line[len(opening["margin"]) :] + "\n"
    assert opening is None, f"the block at {page}:{start} is never closed"
    return blocks


def blocks_of(page):
    return parse(page, PAGES[page].read_text())


def prose_of(page):
    """The text of a page without its fenced blocks."""
    lines = PAGES[page].read_text().splitlines()
    for block in reversed(blocks_of(page)):
        closing_fence = block.line + block.text.count("\n") + 1
        del lines[block.line - 1 : closing_fence]
    return "\n".join(lines)


def find(page, phrase):
    """The one block of the page that holds the phrase."""
    found = [block for block in blocks_of(page) if phrase in block.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} hold {phrase!r}"
    return found[0]


def covers(page, *phrases):
    """Gives the test the one block of the page that holds each phrase, as the fixture `block` or `blocks`."""

    def mark(test):
        test.covered = [(page, phrase) for phrase in phrases]
        return test

    return mark


def shape(text):
    """The lines of some output, less what differs between runs: files, times, numbers and alignment."""
    text = re.sub(r"[\w.]+\.(py|md):\d+( in [\w<>]+)?", "FILE:LINE", text)
    text = re.sub(r"(up to )?[\d.]+ (µs|ms|s|min)\b", "TIME", text)
    text = re.sub(r"0x[\da-f]+|\d{8}-\d{6}-[\da-f]+", "ID", text)
    text = re.sub(r"(?<=pid )\d+|(?<=operation )\d+|\d+(?=%| of \d| collectives| library)", "N", text)
    return [re.sub(r"(?<=\S) +", " ", line).rstrip() for line in text.splitlines()]


def shell(script, folder, timeout=_SHELL_TIMEOUT, **env):
    """Runs it in that folder, with this Python's programs and the folder's own `bin` first on the path."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    path = [str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    ours = {"PATH": os.pathsep.join(path), "HANGLESS_DIR": str(folder / "jobs"), "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = ["bash", "-c", script]
    with subprocess.Popen(command, cwd=folder, env=inherited | ours | env, text=True, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except BaseException:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()
            raise
    return subprocess.CompletedProcess(script, process.returncode, stdout, stderr)
