"""Real monitors on loopback, with ranks that need no torch and links that can be cut."""

import contextlib
import json
import selectors
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec
import psutil
from waiting import LIMIT, until

from hangless.monitor._hosts import Host, Network
from hangless.monitor.net._timing import Timing
from hangless.record._folders import new_job_name
from hangless.record._layout import BROADCAST

SECRET = "a secret"


class Cables(threading.Thread):
    """Carries each host's calls to each other. A connection that meets a cut is dead for good, and silent."""

    def __init__(self):
        super().__init__(daemon=True)
        self.cut, self.bytes, self.calls, self.is_open = set(), 0, [], True
        self._selector = selectors.DefaultSelector()
        self._sockets = []

    def lay(self, caller, called, port):
        """Returns the port for `caller` to use."""
        listener = socket.create_server(("127.0.0.1", 0))
        self._watch(listener, self._accept, (caller, called), port)
        return listener.getsockname()[1]

    def _watch(self, source, *action):
        self._sockets.append(source)
        self._selector.register(source, selectors.EVENT_READ, action)

    def _accept(self, listener, pair, port):
        near, far = listener.accept()[0], socket.socket()
        self.calls.append(pair)
        self._sockets += [near, far]
        if pair not in self.cut and far.connect_ex(("127.0.0.1", port)):
            near.close()
        elif pair not in self.cut:
            for source, target in ((near, far), (far, near)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._watch(source, self._carry, pair, target)

    def _carry(self, source, pair, target):
        with contextlib.suppress(OSError):
            if pair not in self.cut and (data := source.recv(2**20)):
                self.bytes += len(data)
                target.sendall(data)
                return
        self._selector.unregister(source)
        if pair not in self.cut:
            with contextlib.suppress(OSError):
                target.shutdown(socket.SHUT_WR)

    def run(self):
        while self.is_open:
            for key, _ in self._selector.select(0.02):
                key.data[0](key.fileobj, *key.data[1:])
        for each in (*self._sockets, self._selector):
            each.close()


class Rank:
    def __init__(self, arguments, listener):
        self.events, self.output, self._commands = [], "", 0
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("fake_rank.py"), json.dumps(arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[listener.fileno()] if listener else [],
            text=True,
        )
        self.readers = [threading.Thread(target=read) for read in (self._read_events, self._read_output)]
        for reader in self.readers:
            reader.start()

    def _read_events(self):
        with self.process.stdout as lines:
            for line in lines:
                self.events.append(json.loads(line))

    def _read_output(self):
        with self.process.stderr as lines:
            for line in lines:
                self.output += line

    def do(self, command, **named):
        self._commands += 1
        print(json.dumps([command, named]), file=self.process.stdin, flush=True)

    def catch_up(self):
        until(lambda: len(self.all("Done")) == self._commands or self.process.poll() is not None)

    def all(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def hears(self, *kinds):
        return until(lambda: [event for event in self.events if event["type"] in kinds])[0]


class Hosts:
    """`layout` has a host's letter for each rank. All but the `absent` ranks are in the group "world"."""

    def __init__(self, folder, layout, unreachable_after=600.0, cut=(), mute="", absent=()):
        self.names = list(dict.fromkeys(layout))
        self.folders = {name: folder / new_job_name() for name in self.names}
        listeners = {name: socket.create_server(("127.0.0.1", 0)) for name in self.names}
        self.ports = {name: listener.getsockname()[1] for name, listener in listeners.items()}
        self.members = {
            n: tuple(r for r, on in enumerate(layout) if on == n and r not in absent) for n in self.names
        }
        self.cables, self._beat = Cables(), Timing(unreachable_after, len(layout)).beat
        self.cut(*cut)
        self.networks = {name: self._network(name, unreachable_after, mute) for name in self.names}
        self.cables.start()
        self.ranks, fds = {}, {}
        for name, members in self.members.items():
            with listeners[name] as listener:
                for rank in members:
                    own = listener if rank == members[0] and name not in mute else None
                    self.ranks[rank] = Rank([rank, len(layout), name, str(self.folders[name])], own)
                    fds[rank] = own and own.fileno()
        self.do(self.ranks, "join", group="world", members=list(range(len(layout))))
        for rank in self.ranks:  # A monitor that has answered is up, however slow the machine.
            self.ranks[rank].hears("Heard")
        for rank, fd in fds.items() if self.names[1:] else ():
            self.ranks[rank].do("network", network=self.networks[layout[rank]], listener=fd)

    def _network(self, here, unreachable_after, mute):
        def port(name):
            return self.ports[name] if name == here else self.cables.lay(here, name, self.ports[name])

        hosts = (Host(n, n, "127.0.0.1", 0 if n in mute else port(n), self.members[n]) for n in self.names)
        return msgspec.to_builtins(Network(SECRET, here, tuple(hosts), unreachable_after))

    def do(self, ranks, command, **named):
        for rank in ranks:
            self.ranks[rank].do(command, **named)
        for rank in ranks:
            self.ranks[rank].catch_up()

    def settle(self):
        """Returns once the hub has heard all hosts, and all have had a beat that says so."""
        self.do(self.ranks, "join", group="settling", members=sorted(self.ranks))
        last = max(self.ranks)
        self.do([rank for rank in self.ranks if rank != last], "call", group="settling")
        self.do([last], "call", group="settling", kind=BROADCAST)
        self.verdict(self.ranks, "mismatch", (last,) if len(self.ranks) > 2 else ())
        self.do(self.ranks, "call")  # Otherwise they would count as victims of that verdict.
        self.do(self.ranks, "finish")
        for rank in self.ranks.values():
            rank.events.remove(rank.hears("Fail"))
        self.await_beats()
        return self

    def await_beats(self):
        """Messages are encrypted, but what the hub sends once a beat is due comes after that beat."""
        for _ in range(2):
            time.sleep(self._beat)
            until(lambda carried=self.cables.bytes: self.cables.bytes > carried)

    def cut(self, *sides):
        """No host on one side can reach one on another. With no sides, all is mended."""
        self.cables.cut = {(a, b) for one in sides for two in sides if one != two for a in one for b in two}

    def verdict(self, ranks, cause, culprits):
        verdicts = [self.ranks[rank].hears("Fail")["verdict"] for rank in ranks]
        for verdict in verdicts:
            assert (verdict["cause"], tuple(verdict["culprits"])) == (cause, culprits), verdict["message"]
        return verdicts[0]["message"]

    def events(self, kind):
        return [event for rank in self.ranks.values() for event in rank.all(kind)]

    def output(self, host):
        return "".join(self.ranks[rank].output for rank in self.members[host])

    def monitors(self, hosts=None):
        marks = [self.folders[host].name for host in hosts or self.names]
        lines = ((p, " ".join(p.info["cmdline"] or ())) for p in psutil.process_iter(["cmdline"]))
        return [p for p, line in lines if "hangless.monitor._start" in line and any(m in line for m in marks)]

    def kill(self, host):
        """As if its power were cut: the monitor cannot tell of its ranks, nor they start another."""
        ranks = (self.ranks[rank].process for rank in self.members[host])
        processes = [*self.monitors(host), *(psutil.Process(p.pid) for p in ranks if p.poll() is None)]
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)

    def close(self):
        for host in self.names:
            self.kill(host)
        self.cables.is_open = False
        self.cables.join(LIMIT)
        for rank in self.ranks.values():
            rank.process.wait(LIMIT)
            with contextlib.suppress(OSError):
                rank.process.stdin.close()
            for reader in rank.readers:
                reader.join(LIMIT)
            assert "Traceback" not in rank.output, rank.output
