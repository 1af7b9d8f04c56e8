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


class Proxy(threading.Thread):
    """Carries each host's connections to each other host, counts their bytes, and can slow or cut them.

    A connection that meets a cut stays silent for good, as when packets are dropped.
    """

    def __init__(self):
        super().__init__(daemon=True)
        self.cut = set()  # Pairs of a caller and the host that it cannot reach.
        self.delay = 0.0  # The seconds that pass before each batch of what has arrived is passed on.
        self.bytes = 0
        self.connections = []  # Such a pair for each attempt to connect.
        self.is_open = True
        self._selector = selectors.DefaultSelector()
        self._sockets = []

    def add_route(self, caller, called, port):
        """Returns a port through which `caller` reaches `port` of the host `called`."""
        listener = socket.create_server(("127.0.0.1", 0))
        self._on_readable(listener, self._accept, (caller, called), port)
        return listener.getsockname()[1]

    def _on_readable(self, source, *action):
        self._sockets.append(source)
        self._selector.register(source, selectors.EVENT_READ, action)

    def _accept(self, listener, pair, port):
        near, _ = listener.accept()
        far = socket.socket()
        self.connections.append(pair)
        self._sockets += [near, far]
        if pair not in self.cut and far.connect_ex(("127.0.0.1", port)):
            near.close()
        elif pair not in self.cut:
            for source, target in ((near, far), (far, near)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._on_readable(source, self._forward, pair, target)

    def _forward(self, source, pair, target):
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
            ready = self._selector.select(0.02)
            time.sleep(self.delay)
            for key, _ in ready:
                action, *arguments = key.data
                action(key.fileobj, *arguments)
        for each in (*self._sockets, self._selector):
            each.close()


class Rank:
    """A process that runs `fake_rank.py`, with the events that it has reported and its standard error."""

    def __init__(self, arguments, listener):
        self.events = []
        self.output = ""
        self._commands = 0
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

    def wait_for_commands(self):
        until(lambda: len(self.all("Done")) == self._commands or self.process.poll() is not None)

    def all(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def wait_for(self, *kinds):
        """Returns the first event with one of these tags, once there is one."""
        return until(lambda: [event for event in self.events if event["type"] in kinds])[0]


class Hosts:
    """A job on several made-up hosts, each with its own monitor.

    `layout` has a host's letter for each rank. All ranks are members of the group "world", but the
    `absent` ones are never started. `cut` has the sides of a partition that is there from the start.
    """

    def __init__(self, folder, layout, unreachable_after=600.0, cut=(), without_port="", absent=()):
        self.names = list(dict.fromkeys(layout))
        self.folders = {name: folder / new_job_name() for name in self.names}
        listeners = {name: socket.create_server(("127.0.0.1", 0)) for name in self.names}
        self.ports = {name: listener.getsockname()[1] for name, listener in listeners.items()}
        self.members = {
            n: tuple(r for r, on in enumerate(layout) if on == n and r not in absent) for n in self.names
        }
        self.proxy = Proxy()
        self._heartbeat_interval = Timing(unreachable_after, len(layout)).heartbeat_interval
        self.cut(*cut)
        self.networks = {name: self._network(name, unreachable_after, without_port) for name in self.names}
        self.proxy.start()
        self.ranks = {}
        fds = {}
        for name, members in self.members.items():
            with listeners[name] as listener:
                for rank in members:
                    own = listener if rank == members[0] and name not in without_port else None
                    self.ranks[rank] = Rank([rank, len(layout), name, str(self.folders[name])], own)
                    fds[rank] = own and own.fileno()
        self.do(self.ranks, "join", group="world", members=list(range(len(layout))))
        for rank in self.ranks:  # A monitor that has answered is up, however slow the machine.
            self.ranks[rank].wait_for("Heard")
        if len(self.names) > 1:
            for rank, fd in fds.items():
                self.ranks[rank].do("network", network=self.networks[layout[rank]], listener=fd)

    def _network(self, here, unreachable_after, without_port):
        def port(name):
            return self.ports[name] if name == here else self.proxy.add_route(here, name, self.ports[name])

        hosts = (
            Host(n, n, "127.0.0.1", 0 if n in without_port else port(n), self.members[n]) for n in self.names
        )
        return msgspec.to_builtins(Network(SECRET, here, tuple(hosts), unreachable_after))

    def do(self, ranks, command, **named):
        """Calls a method of `fake_rank.Rank` on these ranks, and waits until all have done it."""
        for rank in ranks:
            self.ranks[rank].do(command, **named)
        for rank in ranks:
            self.ranks[rank].wait_for_commands()

    def settle(self):
        """Returns once the coordinator has heard all hosts, and all have had a heartbeat that says so."""
        self.do(self.ranks, "join", group="settling", members=sorted(self.ranks))
        last = max(self.ranks)
        self.do([rank for rank in self.ranks if rank != last], "call", group="settling")
        self.do([last], "call", group="settling", kind=BROADCAST)
        self.verdict(self.ranks, "mismatch", (last,) if len(self.ranks) > 2 else ())
        self.do(self.ranks, "call")  # Otherwise they would count as victims of that verdict.
        self.do(self.ranks, "finish")
        for rank in self.ranks.values():
            rank.events.remove(rank.wait_for("Fail"))
        self.await_heartbeats()
        return self

    def await_heartbeats(self):
        """Waits for two heartbeats. They are encrypted, but what is sent once one is due follows it."""
        for _ in range(2):
            time.sleep(self._heartbeat_interval)
            until(lambda carried=self.proxy.bytes: self.proxy.bytes > carried)

    def cut(self, *sides):
        """No host on one side can reach one on another. With no sides, all is mended."""
        self.proxy.cut = {(a, b) for one in sides for two in sides if one != two for a in one for b in two}

    def verdict(self, ranks, cause, culprits):
        """Checks that these ranks get a verdict with this cause and culprits, and returns its text."""
        verdicts = [self.ranks[rank].wait_for("Fail")["verdict"] for rank in ranks]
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
        self.proxy.is_open = False
        self.proxy.join(LIMIT)
        for rank in self.ranks.values():
            rank.process.wait(LIMIT)
            with contextlib.suppress(OSError):
                rank.process.stdin.close()
            for reader in rank.readers:
                reader.join(LIMIT)
            assert "Traceback" not in rank.output, rank.output
