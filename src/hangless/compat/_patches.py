"""The list of everything in torch that hangless replaces, and the one way to replace it.

Every `import torch` loads this module, so it imports only the standard library. The replacements are
written where they are installed: search for a row's name to find its own. The table in
docs/explanation/patches.md is made from these rows, and tests/compat compares both with a running torch.
"""

import sys
from typing import Any, NamedTuple

AT_IMPORT = "`import torch`"
AT_FIRST_GROUP = "The first group"
WITH_NN = "The first group, or the import of `torch.distributed.nn` if that is later"
WITH_GPUS = "The first group, on a machine with GPUs"
WHEN_WATCHING = "The first watched group"
IN_LAUNCHER = "`hangless run`"
IN_TEST_RANKS = "In the ranks of the test harness"

ALL_VERSIONS = "All"

_DIST = "torch.distributed"
_C10D = "torch.distributed.distributed_c10d"
_NN = "torch.distributed.nn.functional"


class Patch(NamedTuple):
    """One thing in torch that hangless replaces. A patch stays for the life of the process."""

    target: str
    """Its name in `module`, such as "split_group" or "ProcessGroup.send"."""
    module: str
    """The module in which torch looks it up. It has been imported by the moment of the patch."""
    moment: str
    versions: str
    """The versions of torch that get the patch, in words. The code that installs it makes the test."""
    reason: str

    def current(self) -> Any:
        """The target as it is now, for a replacement to wrap."""
        return getattr(*self._owner_and_name())

    def install(self, replacement: object) -> None:
        """Puts `replacement` in the target's place, and a function also wherever torch has imported it."""
        owner, name = self._owner_and_name()
        original = getattr(owner, name)
        setattr(owner, name, replacement)
        # A method is looked up in its class. A class or a setting is meant to change for `module` alone.
        if "." not in self.target and callable(original) and not isinstance(original, type):
            _replace_imported(original, replacement)

    def _owner_and_name(self) -> tuple[object, str]:
        module = sys.modules[self.module]
        class_name, _, name = self.target.rpartition(".")
        return getattr(module, class_name) if class_name else module, name


def _replace_imported(original: object, replacement: object) -> None:
    """Replaces a function in the modules of torch.distributed that have imported it, under whatever name.

    To search all of torch would slow `import torch`. A test checks that the rest holds no such function.
    """
    modules = sys.modules.copy()  # Another thread may be importing.
    for module_name in [name for name in modules if name.startswith(_DIST)]:
        namespace = getattr(modules[module_name], "__dict__", {})
        for name, value in namespace.copy().items():
            if value is original:
                namespace[name] = replacement


BACKEND_PLUGINS = Patch(
    "Backend._plugins",
    _DIST,
    AT_IMPORT,
    ALL_VERSIONS,
    'Up to 2.13, the mere presence of a third-party backend leaves a `"cpu:gloo"` group without a default '
    "backend. hangless therefore leaves itself out of the table's keys.",
)
NEW_GROUP_HELPER = Patch(
    "_new_process_group_helper",
    _C10D,
    AT_IMPORT,
    ALL_VERSIONS,
    "The takeover and watch mode begin here, where torch makes a group. Without `HANGLESS_TAKEOVER` and "
    "`HANGLESS_WATCH`, the wrapper only counts the default groups.",
)
CREATE_STORE = Patch(
    "_create_c10d_store",
    "torch.distributed.rendezvous",
    AT_IMPORT,
    ALL_VERSIONS,
    "It waits for ever if the process that serves the store is stopped. After a restart under "
    "`hangless run`, the wrapper also gives the attempt keys of its own, for every backend.",
)
SPLIT_GROUP = Patch("split_group", _C10D, AT_IMPORT, ALL_VERSIONS, "It refuses a third-party group.")
SHRINK_GROUP = Patch("shrink_group", _C10D, AT_IMPORT, ALL_VERSIONS, "It refuses a third-party group.")
MONITORED_BARRIER = Patch(
    "monitored_barrier",
    _C10D,
    AT_IMPORT,
    "Those in which it accepts only Gloo",
    "It refuses a third-party group.",
)
SET_PG_TIMEOUT = Patch(
    "_set_pg_timeout",
    _C10D,
    AT_IMPORT,
    "Those without `set_timeout`",
    "It overlooks a third-party group.",
)
BATCH_ISEND_IRECV = Patch(
    "batch_isend_irecv",
    _C10D,
    AT_IMPORT,
    "Before 2.14",
    "It launches the calls of a third-party group one by one, which can deadlock on NCCL.",
)
PROCESS_GROUP_NAME = Patch(
    "_process_group_name",
    _C10D,
    AT_FIRST_GROUP,
    ALL_VERSIONS,
    "A rank that leaves itself out of a new group never calls the backend. Watching the naming of groups "
    "lets hangless see that.",
)
SPLIT_SOURCE = Patch(
    "_get_split_source",
    _C10D,
    AT_FIRST_GROUP,
    ALL_VERSIONS,
    "`new_group` would take a backend that supports splitting for NCCL's own, and begin a split on the ranks "
    "that it leaves out.",
)
# An operator is no attribute, so `torch.library` installs this one, and not `Patch.install`.
ALL_GATHER_OUT = Patch(
    "_c10d_functional::all_gather_into_tensor_out",
    "torch.library",
    AT_FIRST_GROUP,
    "Before 2.14",
    "This operator would skip a group that is written in Python.",
)
ALL_GATHER_BASE_BACKWARD = Patch(
    "_AllGatherBase.backward", _NN, WITH_NN, ALL_VERSIONS, "It refuses a third-party group."
)
ALL_GATHER_BACKWARD = Patch(
    "_AllGather.backward",
    _NN,
    WITH_NN,
    ALL_VERSIONS,
    "On a third-party group it would sum after an all-to-all. That needs more memory than the reduce-scatter "
    "that NCCL gets, and rounds differently.",
)
CAPTURE_BEGIN = Patch(
    "CUDAGraph.capture_begin",
    "torch.cuda",
    WITH_GPUS,
    ALL_VERSIONS,
    "hangless learns here which graph its calls go into, and stops querying CUDA events. Watch mode notes "
    "the time, since the older NCCL backend records captured messages as if they were pending.",
)
CAPTURE_END = Patch(
    "CUDAGraph.capture_end", "torch.cuda", WITH_GPUS, ALL_VERSIONS, "hangless resumes its queries here."
)
REPLAY = Patch(
    "CUDAGraph.replay",
    "torch.cuda",
    WITH_GPUS,
    ALL_VERSIONS,
    "A replay runs the captured calls without passing through their group, so hangless records them here.",
)
WAIT = Patch(
    "Work.wait",
    _DIST,
    WHEN_WATCHING,
    ALL_VERSIONS,
    "The Flight Recorder does not show which thread waits for a call, nor that a peer has broken it.",
)
SEND = Patch(
    "ProcessGroup.send",
    _DIST,
    WHEN_WATCHING,
    ALL_VERSIONS,
    "Gloo does not show whether a message is pending. The test harness wraps it too, for the same reason.",
)
RECV = Patch("ProcessGroup.recv", _DIST, WHEN_WATCHING, ALL_VERSIONS, "As for `send`.")
RECV_ANYSOURCE = Patch("ProcessGroup.recv_anysource", _DIST, WHEN_WATCHING, ALL_VERSIONS, "As for `send`.")
GROUP_BARRIER = Patch(
    "ProcessGroup.monitored_barrier",
    _DIST,
    WHEN_WATCHING,
    ALL_VERSIONS,
    "The Flight Recorder has no entry for it, and the rank that raises its error is seldom at fault.",
)
SHUTDOWN = Patch(
    "ProcessGroup.shutdown", _DIST, WHEN_WATCHING, ALL_VERSIONS, "The rank is destroying the group."
)
ABORT = Patch(
    "ProcessGroup.abort", _DIST, WHEN_WATCHING, ALL_VERSIONS, "The rank is leaving an NCCL group at once."
)
REGISTER_GROUP = Patch(
    "_register_process_group",
    _C10D,
    WHEN_WATCHING,
    ALL_VERSIONS,
    "Groups that torch splits or shrinks from others pass only through here.",
)
DESCRIBE_FAILED_CALL = Patch(
    "_get_msg_dict",
    "torch.distributed.c10d_logger",
    WHEN_WATCHING,
    "Those that record Gloo's calls through a hook, as 2.16 does",
    "Torch calls it when a collective raises. The recorder counts a refused call, and the backend does not.",
)
ELASTIC_AGENT = Patch(
    "LocalElasticAgent",
    "torch.distributed.launcher.api",
    IN_LAUNCHER,
    ALL_VERSIONS,
    "The launcher has to wait for the verdict before it ends the ranks.",
)
START_RANK = Patch(
    "SubprocessHandler._popen",
    "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler",
    IN_LAUNCHER,
    ALL_VERSIONS,
    "A job that uses `steps` restarts its ranks from a process that has done their imports.",
)
RENDEZVOUS_HANDLER = Patch(
    "get_rendezvous_handler",
    "torch.distributed.elastic.rendezvous.registry",
    IN_LAUNCHER,
    ALL_VERSIONS,
    "With c10d it waits for the store, and the launcher has to act on signals meanwhile.",
)
DEFAULT_TIMEOUT = Patch(
    "default_pg_timeout", _C10D, IN_TEST_RANKS, ALL_VERSIONS, "New groups get the test's timeout."
)
