"""What `make test-gpu` does: it installs hangless, runs the tests that need a GPU, and then times calls.

It uses the torch of the Python that runs it, and installs everything else into build/gpu.
If `make gpu-wheels` has filled .gpu-wheels, it needs no registry.
Arguments that it does not know go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
WHEELS = ROOT / ".gpu-wheels"
INSTALLED = ROOT / "build" / "gpu"

# The tests leave this many seconds of the run to the benchmark, which gets more if they finish early.
BENCHMARK_SECONDS = 50
# The processes on a GPU take turns, so each further job slows down every collective.
MAX_WORKERS = 8

DESCRIBE_GPU = """
import sys, torch, torch.distributed as dist
if not (torch.cuda.is_available() and dist.is_nccl_available()):
    sys.exit(f"torch {torch.__version__} finds no GPU, or has no NCCL")
torch.zeros(1, device="cuda")
print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}, NCCL {torch.cuda.nccl.version()}")
"""


class Steps:
    """Runs Python commands one after another, each only until the run's time is up."""

    def __init__(self, seconds):
        self.start = time.time()
        self.end = self.start + seconds

    def say(self, text):
        print(f"{time.time() - self.start:4.0f} s  {text}", flush=True)

    def python(self, *arguments, **variables):
        """Runs Python with these arguments and further variables. Returns whether it succeeded."""
        command = [sys.executable, *map(str, arguments)]
        env = os.environ | {"PYTHONUNBUFFERED": "1"} | variables
        try:
            return not subprocess.run(command, cwd=ROOT, env=env, timeout=self.end - time.time()).returncode
        except subprocess.TimeoutExpired:
            self.say("the time is up")
            return False


def install(steps):
    """Installs hangless and the requirements. Returns whether that succeeded."""
    shutil.rmtree(INSTALLED, ignore_errors=True)
    pip = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--target", INSTALLED]
    if WHEELS.is_dir():
        pip += ["--no-index", "--find-links", WHEELS]
    with tempfile.TemporaryDirectory() as copy:
        # From a copy: in the checkout, setuptools would reuse files that an earlier run left in build/.
        for folder in ("src", "csrc"):
            leftovers = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
            shutil.copytree(ROOT / folder, Path(copy, folder), ignore=leftovers)
        for file in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
            shutil.copy(ROOT / file, copy)
        commands = [["--requirement", HERE / "requirements.txt"], ["--no-deps", "--upgrade", copy]]
        return all(steps.python(*pip, *command, PIP_ROOT_USER_ACTION="ignore") for command in commands)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=580, help="for the whole run")
    parser.add_argument("--on-cpu", action="store_true", help="try the run without a GPU, on Gloo")
    return parser.parse_known_args()


def main():
    asked, for_pytest = parse_arguments()
    steps = Steps(asked.seconds)
    if not asked.on_cpu and not steps.python("-c", DESCRIBE_GPU):
        sys.exit(f"make test-gpu needs a GPU that the torch of {sys.executable} can use. Nothing was tested.")
    steps.say(f"installing from {WHEELS.name if WHEELS.is_dir() else 'the registry'}")
    if not install(steps):
        sys.exit(
            "The installation failed. Where no registry is in reach, bring what make gpu-wheels fetches."
        )

    workers = min(MAX_WORKERS, max(2, len(os.sched_getaffinity(0)) // 2))
    steps.say("testing")
    have_passed = steps.python(
        *("-m", "pytest", "-p", "run_plugin", "-p", "xdist", "-p", "pytest_timeout"),
        *("-p", "hangless.testing._plugin", "-p", "no:cacheprovider", "-o", f"testpaths={HERE}"),
        *(("-m", "program_on_cpu", "--slow-programs") if asked.on_cpu else ("-m", "gpu")),
        # Handed out one by one, the tests start in their order.
        *("--numprocesses", workers, "--dist", "load", "--maxschedchunk", 1),
        *("--run-start", steps.start, "--run-deadline", steps.end - BENCHMARK_SECONDS),
        *for_pytest,
        PYTHONPATH=os.pathsep.join([str(INSTALLED), str(HERE)]),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",  # The machine's own plugins may be slow to load, or start CUDA.
    )
    if not for_pytest:
        steps.say("running the benchmark")
        if not steps.python(ROOT / "benchmarks" / "gpu_calls.py", PYTHONPATH=str(INSTALLED)):
            steps.say("the benchmark did not finish, which does not fail the run")
    steps.say("the tests passed" if have_passed else "the tests FAILED")
    sys.exit(0 if have_passed else 1)


if __name__ == "__main__":
    main()
