"""Headless Chromium, driven over its debugging pipe, so that it opens no port."""

import contextlib
import itertools
import json
import os
import select
import shutil
import signal
import subprocess
import time

LIMIT = 60
_FLAGS = (
    "--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run "
    "--disable-background-networking --disable-component-update --disable-sync"
)


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Browser:
    """One Chromium with one tab, which opens pages and evaluates JavaScript in them."""

    def __init__(self, folder):
        self._folder = folder
        self._numbers = itertools.count(1)
        self._unread = b""
        self._session = {}
        self._events = []
        flags = [
            *_FLAGS.split(),
            f"--user-data-dir={folder}/profile",
        ]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", find_chromium(), *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def start(self):
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")
        self.call(
            "Emulation.setDeviceMetricsOverride", width=1200, height=800, deviceScaleFactor=1, mobile=False
        )

    def close(self):
        # Chromium is reaped only when this block ends, so its group id cannot have been reused.
        with self._process, contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _receive(self):
        deadline = time.monotonic() + LIMIT
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], max(0, deadline - time.monotonic()))[0]
            data = self._process.stdout.read(2**16)
            assert data, "Chromium has ended"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        self._events.append(json.loads(message))
        return self._events[-1]

    def call(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (answer := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def events(self, method):
        """The parameters of each such event since the page was opened."""
        return [event["params"] for event in self._events if event.get("method") == method]

    def open(self, page):
        path = self._folder / f"{next(self._numbers)}.html"
        path.write_text(page, encoding="utf-8")
        self._events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.events("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression="e.innerText"):
        """Evaluate `expression` for each element `e` that matches the selector."""
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")
