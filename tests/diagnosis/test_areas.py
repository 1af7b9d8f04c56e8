"""What an event says of its culprits: their hosts, their GPUs, and where the evidence points."""

import pytest
from published import ECC_ERROR

from hangless.diagnosis._area import area_of_exception
from hangless.diagnosis._event import event_of
from hangless.record._events import Device, EventKind
from hangless.record._snapshot import (
    Death,
    Departure,
    Failure,
    Gpu,
    GpuFault,
    JobSnapshot,
    Kind,
    Membership,
    Operation,
    RankSnapshot,
    Signal,
    Silence,
    State,
)
from hangless.record._verdict import Cause, Verdict

ECC = Failure("AcceleratorError", ECC_ERROR)
OUT_OF_MEMORY = Failure("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB")
LOST = Silence(16.0, 15.0)


def event(cause, culprits, *ranks):
    return event_of(EventKind.VERDICT, Verdict(cause, culprits, "text"), JobSnapshot(len(ranks), 0.0, ranks))


@pytest.mark.parametrize(
    ("failure", "area"),
    [
        (ECC, "hardware"),
        (
            Failure("RuntimeError", "CUDA error: uncorrectable NVLink error detected during the execution"),
            "hardware",
        ),
        (Failure("TrainerError", "step 7 failed", earlier=(ECC,)), "hardware"),
        (Failure("RuntimeError", f"worker 3 reported: {ECC_ERROR}"), None),
        (Failure("ValueError", ECC_ERROR), None),
        (Failure("RuntimeError", "CUDA error: unspecified launch failure"), None),
        (
            Failure(
                "RuntimeError",
                "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
            ),
            None,
        ),
        (Failure("RuntimeError", "CUDA error: device-side assert triggered"), "code"),
        (OUT_OF_MEMORY, "code"),
        (Failure("KeyError", "'loss'", earlier=(OUT_OF_MEMORY,)), "code"),
        (Failure("ModuleNotFoundError", "No module named 'einops'"), "setup"),
        (Failure("OSError", "[Errno 28] No space left on device"), "setup"),
        (Failure("RuntimeError", "DataLoader worker (pid 12) is killed by signal: Killed. "), "setup"),
        (Failure("OSError", "[Errno 5] Input/output error"), None),
        (Failure("FileNotFoundError", "[Errno 2] No such file or directory: 'shard-7'"), None),
        (Failure("ConnectionResetError", "[Errno 104] Connection reset by peer"), None),
        (Failure("DistNetworkError", "failed to recv, got 0 bytes"), None),
        (Failure("HfHubHTTPError", "429 Client Error: Too Many Requests"), None),
        (Failure("gaierror", "[Errno -3] Temporary failure in name resolution"), None),
        (Failure("RuntimeError", "PytorchStreamWriter failed writing file data/7: file write failed"), None),
        (Failure("RuntimeError", "HIP error: uncorrectable ECC error encountered"), None),
        (Failure("RuntimeError", "Found no NVIDIA driver on your system."), "setup"),
        (Failure("RuntimeError", "can't start new thread"), "setup"),
        (Failure("KeyboardInterrupt", ""), None),
    ],
)
def test_where_an_exception_points(failure, area):
    assert area_of_exception(failure) == area


def test_only_the_gpu_with_the_fault_is_named():
    gpus = (Gpu(0, "H100", "0000:19:00.0", "GPU-a"), Gpu(1, "H100", "0000:3B:00.0", "GPU-b"))
    faulty = RankSnapshot(1, "node7", gpus=gpus, gpu_faults=(GpuFault(1.0, ECC, 1, is_sticky=True),))
    found = event(Cause.RAISED, (1,), RankSnapshot(0, "node6", gpus=gpus), faulty)
    assert (found.hosts, found.points_to) == (("node7",), "hardware")
    assert found.devices == (Device(1, "node7", 1, "H100", "0000:3B:00.0", "GPU-b"),)
    killed = event(Cause.DIED, (0,), RankSnapshot(0, "node6", gpus=gpus, death=Death(1.0, "SIGKILL")))
    assert ([each.uuid for each in killed.devices], killed.points_to) == (["GPU-a", "GPU-b"], None)


def test_a_fault_that_the_rank_got_over_does_not_explain_its_bug():
    old = GpuFault(1.0, Failure("DistBackendError", "NCCL: unhandled cuda error"))
    rank = RankSnapshot(
        0, "a", gpu_faults=(old,), left=Departure(9.0, "exited", failure=Failure("KeyError", ""))
    )
    assert event(Cause.RAISED, (0,), rank).points_to == "code"


def test_culprits_whose_evidence_differs_or_is_missing_point_nowhere():
    bad = RankSnapshot(0, "a", left=Departure(1.0, "exited", failure=ECC))
    buggy = RankSnapshot(1, "b", left=Departure(1.0, "exited", failure=Failure("KeyError", "")))
    assert event(Cause.RAISED, (0, 1), bad, buggy).points_to is None
    assert event(Cause.RAISED, (0, 1), bad).points_to is None


@pytest.mark.parametrize(
    ("rank", "area"),
    [
        (RankSnapshot(0, left=Departure(1.0, "exited")), "code"),
        (RankSnapshot(0, left=Departure(1.0, "exited", status=3)), None),
        (RankSnapshot(0, left=Departure(1.0, "exited"), signal=Signal("SIGTERM", 0.9)), None),
    ],
)
def test_only_an_exit_with_no_reason_is_a_bug(rank, area):
    assert event(Cause.EXITED, (0,), rank).points_to == area


@pytest.mark.parametrize(
    ("silences", "area"),
    [
        ([None, None, LOST], "hardware"),
        ([None, LOST], "hardware"),
        ([None, LOST, LOST], None),
        ([None, Silence(16.0, 15.0, kernel_answered=True)], None),
        ([None, Silence(5.0, 15.0)], None),
        ([None, Silence(16.0, 15.0, ever_heard=False)], None),
    ],
)
def test_a_silent_host_is_hardware_unless_it_answers_or_this_side_is_the_smaller(silences, area):
    ranks = [RankSnapshot(rank, f"node{rank}", silence=each) for rank, each in enumerate(silences)]
    assert event(Cause.UNREACHABLE, tuple(r.rank for r in ranks if r.silence), *ranks).points_to == area


def test_a_host_that_is_cut_off_before_it_has_heard_of_all_others_blames_no_hardware():
    unheard = RankSnapshot(1, "node1", silence=Silence(16.0, 15.0, ever_heard=False))
    ranks = RankSnapshot(0, "node0", silence=LOST), unheard, RankSnapshot(2, "node2")
    assert event(Cause.UNREACHABLE, (0,), *ranks).points_to is None


@pytest.mark.parametrize(("issued_at", "area"), [(-15.5, "hardware"), (-5.0, None)])
def test_a_silent_host_that_still_took_part_in_calls_is_only_behind_a_firewall(issued_at, area):
    call = Operation(7, "world", 7, Kind.ALL_REDUCE, State.DONE, issued_at=issued_at)
    seen = RankSnapshot(0, "node0", groups=(Membership("world", "0", (0, 1)),), operations=(call,))
    assert event(Cause.UNREACHABLE, (1,), seen, RankSnapshot(1, "node1", silence=LOST)).points_to == area


def test_a_verdict_on_thousands_of_ranks_stays_small():
    ranks = [RankSnapshot(rank, f"node{rank // 8}", gpus=(Gpu(rank % 8),)) for rank in range(4096)]
    found = event(Cause.DEADLOCK, tuple(range(4096)), *ranks)
    assert (len(found.hosts), len(found.devices)) == (512, 64)
