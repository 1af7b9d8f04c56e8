"""A rank that is forked from the launcher's server, against one that starts as a new interpreter.

The test's process is the launcher. Packages count as installed when they lie in a `site-packages` folder.
"""

import json
import os
import signal
import subprocess
import sys
import textwrap
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from waiting import LIMIT, until

from hangless.record._run_folder import RunFolder
from hangless.recovery.warm._imports import Description, describe_imports
from hangless.recovery.warm._starter import WarmStarter
from hangless.system._json import from_json, to_json

# Each package notes the process in which it was imported.
HEADER = "import os\nIMPORTED_IN = os.getpid()\n"
PRELOADED = {
    "plain": "",
    "before_torch": "os.environ.setdefault('BEFORE_TORCH', 'set')",
    "reads_early": "VALUE = os.environ['SET_EARLY']",
    "writes": "import sys; os.environ['WRITTEN'] = 'yes'; sys.path.append('/vendored')",
    "lists_variables": "OWN = {k: v for k, v in os.environ.items() if k.startswith('LISTS_')}",
    "probes": "import importlib.util; assert importlib.util.find_spec('reads_rank')",
    "draws": "import random; random.random()",
    "partly": "",
}
LEFT_OUT = {
    "reads_rank": "VALUE = os.environ['RANK']",
    "reads_attempt": "try:\n    VALUE = os.getenv('TORCHELASTIC_RESTART_COUNT')\nexcept Exception:\n    pass",
    "reads_late": "VALUE = os.environ.get('SET_LATE')",
    "reads_too_early": "VALUE = os.environ.get('SET_EARLY')",
    "prefixed": "VALUE = [v for k, v in os.environ.items() if k.startswith('PREFIXED_')]",
    "copies_variables": "COPY = dict(os.environ)",
    "has_thread": "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()",
    "has_native_thread": (
        "import ctypes as c; libc = c.CDLL(None)\n"
        "libc.pthread_create(c.byref(c.c_ulong()), None, libc.pause, None)"
    ),
    "holds_file": "FILE = open(__file__)",
    "seeds": "import random; random.seed(7)",
    "needs_script": "import sys; sys.modules['__main__'].SETTING",
    "uses_shadowed": "import shadowed; VALUE = shadowed.WHOSE",
    "depends": "try:\n    import reads_rank\nexcept ImportError:\n    pass",
    "partly.bad": "VALUE = os.environ['LOCAL_RANK']",
}
SCRIPT = f"""\
import os, sys
SETTING = 1
import before_torch, reads_too_early
os.environ["SET_EARLY"] = "early"
import torch, numpy.random
os.environ.update(SET_LATE="late", PREFIXED_OPTION="on")
import importlib, json, random, signal, own
from hangless.recovery.warm._imports import describe_imports
packages = [importlib.import_module(name) for name in {[*PRELOADED, *LEFT_OUT]}] + [own]
exec(sys.argv[1])
"""
DESCRIBE = "print(describe_imports())"
LOOK_AROUND = """
print(json.dumps({
    "same": {
        "arguments": [sys.argv, sys.orig_argv, open("/proc/self/cmdline").read()],
        "environment": [dict(os.environ), open("/proc/self/environ").read(), type(os.environ).__name__],
        "places": [sys.path, os.getcwd(), __file__],
        "main": [sorted(globals()), __name__, __package__, __spec__ and __spec__.name, str(type(__loader__))],
        "is_main": vars(sys.modules["__main__"]) is globals(),
        "finders": [getattr(finder, "__name__", type(finder).__name__) for finder in sys.meta_path],
        "family": [os.getppid(), os.getsid(0) == os.getpid(), os.getpgid(0) == os.getpid()],
        "signals": [str(signal.getsignal(number)) for number in range(1, 32)] + [signal.set_wakeup_fd(-1)],
        "files": [len(os.listdir("/proc/self/fd")), os.readlink("/proc/self/fd/0"), sys.stdout.write_through],
        "values": [getattr(package, "VALUE", None) for package in packages],
        "threads": [torch.get_num_threads(), sys.modules["threading"].active_count()],
        "seeded": random.random(),
    },
    "fresh": [torch.rand(1).item(), numpy.random.random()],
    "preloaded": [package.__name__ for package in packages if package.IMPORTED_IN != os.getpid()],
}))
"""


class Launcher:
    """Starts one script's ranks, cold or warm, in a folder of its own."""

    def __init__(self, folder, script, program=("project/train.py",)):
        self.folder = folder
        self.program = program
        self.notices = []
        self.starter = WarmStarter(self.notices.append)
        self.processes = []
        self.run_folder = RunFolder(folder / RunFolder.prefix_for(os.getpid()))
        self.run_folder.path.mkdir()
        self.write("project/train.py", script)

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)

    def command(self, code):
        return [sys.executable, "-u", *self.program, code]

    def environment(self, rank=0, **more):
        path = [str(self.folder / "site-packages"), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {
            **{name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
            "PYTHONPATH": os.pathsep.join(path),
            "_HANGLESS_RUN": str(self.run_folder.path),
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            **more,
        }

    def start(self, code, rank=0, *, is_warm=True, **variables):
        arguments = self.command(code), self.environment(rank, **variables)
        name = self.folder / str(len(self.processes))
        with open(f"{name}.out", "w") as out, open(f"{name}.err", "w") as err:
            if is_warm:
                process = self.starter.start(*arguments, out, err)
            else:
                process = subprocess.Popen(
                    arguments[0], env=arguments[1], stdout=out, stderr=err, start_new_session=True
                )
        assert process, self.notices
        self.processes.append(process)
        return process

    def finish(self, process):
        """Its exit code, its output and its errors."""
        code = process.wait(LIMIT)
        name = str(self.processes.index(process))
        return code, *((self.folder / f"{name}.{kind}").read_text() for kind in ("out", "err"))

    def output(self, *args, **named):
        code, output, errors = self.finish(self.start(*args, **named))
        assert code == 0, errors
        return output

    def close(self):
        self.starter.close()
        for process in self.processes:
            process.send_signal(signal.SIGKILL)
            process.wait(LIMIT)


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    """A launcher whose server has preloaded what `SCRIPT` imports."""
    launcher = Launcher(tmp_path_factory.mktemp("warm"), SCRIPT)
    for name, code in {**PRELOADED, **LEFT_OUT, "shadowed": "WHOSE = 'installed'"}.items():
        launcher.write(f"site-packages/{name.replace('.', '/')}/__init__.py", HEADER + code)
    launcher.write("project/shadowed.py", "WHOSE = 'own'")
    launcher.write("project/own.py", HEADER)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(launcher.folder)
        launcher.description = launcher.output(DESCRIBE, is_warm=False, TORCHELASTIC_RESTART_COUNT="0")
        launcher.starter.prepare([launcher.description, altered(launcher.description, local_rank=1)])
        yield launcher
        launcher.close()


@pytest.fixture(scope="module")
def views(launcher):
    """What a cold rank sees, and what two warm ones do."""
    variables = {"rank": 1, "TORCHELASTIC_RESTART_COUNT": "3"}
    return [json.loads(launcher.output(LOOK_AROUND, is_warm=each, **variables)) for each in (0, 1, 1)]


@pytest.fixture
def starter():
    notices = []
    starter = WarmStarter(notices.append)
    starter.notices = notices
    yield starter
    starter.close()


def altered(text, local_rank=0, at_torch=(), files=()):
    """The description of another rank."""
    description = from_json(text, Description)
    description.environment_at_start["LOCAL_RANK"] = str(local_rank)
    description.environment_at_torch.update(at_torch)
    description.files.update(files)
    return to_json(description)


def with_only(text, name, path):
    """The description of a rank that has imported just this module."""
    description = from_json(text, Description)
    description.files.clear()
    description.files[name] = str(path)
    return to_json(description)


def test_a_warm_rank_sees_what_a_cold_one_does(views):
    cold, warm, _ = views
    assert warm["same"] == cold["same"]


def test_each_warm_rank_has_seeds_of_its_own(views):
    _, first, second = views
    assert set(first["fresh"]).isdisjoint(second["fresh"])


def test_only_harmless_installed_packages_are_preloaded(launcher, views):
    cold, warm, _ = views
    assert cold["preloaded"] == []
    assert warm["preloaded"] == list(PRELOADED)
    [notice] = [notice for notice in launcher.notices if "anew" in notice]
    assert "reads_rank reads RANK" in notice


def test_a_warm_rank_reports_to_the_launcher_and_the_server_does_not(launcher):
    process = launcher.start("raise ValueError('bad batch')", rank=1)
    launcher.finish(process)
    state = launcher.run_folder.state_of(process.pid)
    assert state.launcher_rank == 1
    assert state.dump_signal
    assert "bad batch" in str(state.left.failure)
    reported = {int(path.stem) for path in launcher.run_folder.path.glob("*.state")}
    assert reported <= {process.pid for process in launcher.processes}


def test_a_warm_rank_ends_as_a_script_does(launcher):
    code = """
        import atexit, threading
        atexit.register(print, "exit handler")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        raise ValueError("bad batch")
    """
    cold, warm = (launcher.start(textwrap.dedent(code), is_warm=each) for each in (False, True))
    ending = launcher.finish(warm)
    assert ending == launcher.finish(cold)
    assert ending[:2] == (1, "thread\nexit handler\n")


def test_a_file_that_is_left_open_is_flushed_at_exit(launcher):
    launcher.output("log = open('log', 'w'); log.write('last line')")
    assert (launcher.folder / "log").read_text() == "last line"


@pytest.mark.parametrize(
    ("code", "expected"), [("sys.exit(3)", 3), ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT)]
)
def test_the_exit_code_is_the_scripts(launcher, code, expected):
    assert launcher.start(code).wait(LIMIT) == expected


def test_a_warm_rank_is_the_launchers_child_until_that_reaps_it(launcher):
    process = launcher.start("signal.pause()")
    assert process.poll() is None
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.01)
    os.killpg(process.pid, signal.SIGTERM)  # As torchrun does.
    ending = until(lambda: os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG))
    assert ending.si_status == signal.SIGTERM
    assert process.poll() == process.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("backend", "variables"),
    [("hangless", {}), ("gloo", {"HANGLESS_TAKEOVER": "gloo"}), ("gloo", {"HANGLESS_WATCH": "1"})],
    ids=["ours", "taken over", "watched"],
)
def test_an_attempt_does_not_see_the_keys_of_an_earlier_one(launcher, backend, variables):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=LIMIT))
    code = f"""
        import torch.distributed as dist
        dist.init_process_group("{backend}")
        count = torch.tensor(dist.distributed_c10d._get_default_store().add("arrivals", 1))
        dist.all_reduce(count)
        print(count.item())
        dist.destroy_process_group()
    """
    variables = variables | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": "2",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    for prefix in ("", "attempt 1"):
        variables["_HANGLESS_STORE_PREFIX"] = prefix
        ranks = [launcher.start(textwrap.dedent(code), rank, **variables) for rank in range(2)]
        assert [launcher.finish(rank) for rank in ranks] == [(0, "3\n", "")] * 2


def test_a_module_runs_as_with_python_m(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launcher = Launcher(tmp_path, "", program=("-m", "installed.train"))
    launcher.write("site-packages/installed/__init__.py", HEADER)
    launcher.write(
        "site-packages/installed/train.py",
        "import json, os, random, signal, sys, numpy.random, torch, installed\n"
        "from hangless.recovery.warm._imports import describe_imports\n"
        "packages = [installed]; random.seed(0); exec(sys.argv[1])",
    )
    try:
        # One command line for both, so that one cold start shows what it sees and describes itself.
        code = f"{LOOK_AROUND}\n{DESCRIBE}"
        cold, description = launcher.output(code, is_warm=False).splitlines()
        launcher.starter.prepare([description])
        warm = json.loads(launcher.output(code).splitlines()[0])
    finally:
        launcher.close()
    assert warm["same"] == json.loads(cold)["same"]
    assert warm["preloaded"] == []  # The program's package is the user's, wherever it is installed.
    assert launcher.notices == []


def test_describing_runs_no_code_of_a_lazy_module(monkeypatch):
    class Lazy(type(sys)):
        def __getattribute__(self, name):
            raise AssertionError(name)

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lazy", Lazy("lazy"))
        text = describe_imports()
    assert text.isascii()
    assert from_json(text, Description).files["pytest"] == pytest.__file__


@pytest.mark.parametrize(
    ("command", "variables", "reason"),
    [
        (["numactl", sys.executable, "-u", "project/train.py"], {}, "not started directly"),
        (["/another/python", "-u", "project/train.py"], {}, "not started directly"),
        (["project/train.py"], {}, "not started directly"),
        ([sys.executable, "-u", "project"], {}, "not a file of Python source"),
        ([sys.executable, "-u", "project/own.py"], {}, "another program"),
        ([sys.executable, "-u", "project/train.py"], {"TORCH_LOGS": "all"}, "TORCH_LOGS is not as it was"),
        ([sys.executable, "-u", "project/train.py"], {"LOCAL_RANK": "2"}, "may differ between ranks"),
    ],
)
def test_another_command_or_environment_starts_cold(launcher, command, variables, reason):
    for _ in range(2):
        assert launcher.starter.start(command, launcher.environment(**variables), None, None) is None
    assert sum(reason in notice for notice in launcher.notices) == 1


def test_a_start_is_cold_without_a_word_until_the_starter_is_prepared(launcher, starter):
    assert starter.start(launcher.command(""), launcher.environment(), None, None) is None
    assert starter.notices == []


def why_cold(launcher, starter, *descriptions):
    starter.prepare(descriptions)
    assert starter.start(launcher.command(""), launcher.environment(), None, None) is None
    [notice] = starter.notices
    return notice


def test_ranks_that_set_their_own_variables_before_torch_start_cold(launcher, starter):
    other = altered(launcher.description, 1, at_torch={"CUDA_VISIBLE_DEVICES": "1"})
    assert "CUDA_VISIBLE_DEVICES differs" in why_cold(launcher, starter, launcher.description, other)


def test_ranks_start_cold_if_the_script_replaces_a_module_of_the_servers(launcher, starter):
    description = altered(launcher.description, files={"selectors": "/project/selectors.py"})
    assert "/project/selectors.py takes the place" in why_cold(launcher, starter, description)


def test_ranks_start_cold_after_a_damaged_description(launcher, starter):
    assert "the fork server failed" in why_cold(launcher, starter, launcher.description[:100])


def test_ranks_start_cold_if_the_server_dies(launcher, starter):
    launcher.write("site-packages/dies.py", "import os; os._exit(1)")
    description = with_only(launcher.description, "dies", launcher.folder / "site-packages/dies.py")
    assert "the fork server has ended" in why_cold(launcher, starter, description)


@pytest.mark.parametrize("kills_server", [False, True])
def test_a_killed_spare_is_replaced_while_the_server_lives(launcher, starter, kills_server):
    starter.prepare([with_only(launcher.description, "torch", torch.__file__)])
    until(lambda: starter._spares._stock)
    spare = psutil.Process(starter._spares._stock[0].process.pid)
    server = psutil.Process(starter._server._process.pid)
    for victim in [spare, server] if kills_server else [spare]:
        victim.kill()
        until(lambda victim=victim: has_ended(victim))
    process = starter.start(launcher.command("sys.exit(3)"), launcher.environment(), None, None)
    if kills_server:
        assert process is None
        assert starter.notices == ["ranks restart cold, which is slower: the fork server has ended"]
    else:
        assert process.wait(LIMIT) == 3


def test_ranks_start_cold_if_importing_torch_touches_cuda(launcher, starter):
    # A stand-in for torch, which the server finds first.
    folder = launcher.folder / "stand-in/site-packages"
    launcher.write(folder / "torch/__init__.py", "from torch import cuda\ndef initial_seed(): return 0")
    launcher.write(folder / "torch/cuda.py", "def is_initialized(): return True")
    description = from_json(
        with_only(launcher.description, "torch", folder / "torch/__init__.py"), Description
    )
    start = description.environment_at_start
    start["PYTHONPATH"] = f"{folder}:{start['PYTHONPATH']}"
    assert "torch touches CUDA" in why_cold(launcher, starter, to_json(description))


LAUNCHER = """\
import signal, sys
from hangless.recovery.warm._starter import WarmStarter
starter = WarmStarter(print)
starter.prepare([open("description").read()])
signal.signal(signal.SIGUSR1, lambda *_: starter.close())
while True:
    signal.pause()
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR1], ids=["killed", "closed"])
@pytest.mark.parametrize("rest", ["", "import time; time.sleep(600)"], ids=["ready", "importing"])
def test_the_server_ends_with_the_launcher(launcher, tmp_path, number, rest):
    mark = tmp_path / "imported"
    name = f"marks_{number}_{len(rest)}"
    launcher.write(f"site-packages/{name}.py", f"open({str(mark)!r}, 'w').close()\n{rest}")
    file = launcher.folder / f"site-packages/{name}.py"
    launcher.write("description", with_only(launcher.description, name, file))
    with subprocess.Popen([sys.executable, "-c", LAUNCHER]) as process:
        try:
            until(mark.exists)
            expected = 1 if rest else 2  # A server that is ready has forked a spare.
            until(lambda: len(psutil.Process(process.pid).children()) == expected)
            children = psutil.Process(process.pid).children()
            process.send_signal(number)
            until(lambda: all(map(has_ended, children)))
        finally:
            process.kill()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
