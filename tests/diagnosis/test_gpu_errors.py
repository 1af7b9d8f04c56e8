"""Which errors lie with a rank's GPU, and who is named for them."""

import pytest
from next_steps import assert_ends_with_next_step
from snapshot_builder import NOW, Scene, says

from hangless.cli.explain._rank_details import describe_rank
from hangless.diagnosis._gpu_errors import Trouble, gpu_error
from hangless.diagnosis._post_mortem import post_mortem
from hangless.monitor.net._clocks import Offset, translate
from hangless.record._snapshot import Death, Departure, Failure, Gpu, GpuFault, Kind
from hangless.record._verdict import Cause, Verdict

CUDA = "world/cuda"
ASSERT = "CUDA error: device-side assert triggered"
ECC = "CUDA error: uncorrectable ECC error encountered"
LINK = "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
IN_NCCL = "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error, NCCL version 2.28.9\nLast error:\n"
NO_MEMORY = IN_NCCL + "Cuda failure 2 'out of memory'"
EARLIER = Verdict(Cause.ABORTED, (3,), "rank 3 aborted a group")


@pytest.mark.parametrize(
    ("text", "trouble", "is_sticky"),
    [
        (ASSERT + "\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1", Trouble.KERNEL, True),
        ("CUDA error during end event query: an illegal memory access was encountered", Trouble.KERNEL, True),
        (IN_NCCL + "Cuda failure 700 'an illegal memory access was encountered'", Trouble.KERNEL, True),
        (ECC, Trouble.MEMORY, True),
        (LINK, Trouble.LINK, True),
        ("CUDA error: unspecified launch failure", Trouble.UNSPECIFIC, True),
        (NO_MEMORY, Trouble.OUT_OF_MEMORY, False),
        (IN_NCCL + "Failed to CUDA calloc async 608 bytes", Trouble.OUT_OF_MEMORY, False),
        ("NCCL Error 1: unhandled cuda error", Trouble.UNSPECIFIC, False),
    ],
)
def test_errors_of_a_gpu(text, trouble, is_sticky):
    error = gpu_error(text)
    assert (error.trouble, error.is_sticky) == (trouble, is_sticky)


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: operation not permitted when stream is capturing",
        "CUDA error: operation failed due to a previous error during capture",
        IN_NCCL + "Cuda failure 'operation not permitted when stream is capturing'",
        IN_NCCL + "Cuda failure 'dependency created on uncaptured work in another stream'",
        "CUDA error: driver shutting down",
        IN_NCCL + "Cuda failure 'driver shutting down'",
        IN_NCCL + "socketProgress: Connection closed by remote peer node7<51159>",
        "NCCL error: remote process exited or there was a network error\nCuda failure 'out of memory'",
        "NCCL communicator was aborted on rank 1",
        "Tensors must be CUDA and dense",
        "misaligned address in the index file",
    ],
)
def test_errors_that_are_no_fault_of_a_gpu(text):
    assert gpu_error(text) is None


def scene(waiting=(0,)):
    job = Scene(4).group(CUDA, range(4))
    for rank in range(4):
        job.set(rank, gpus=(Gpu(0, "NVIDIA H100", f"0000:{0x3A + rank:x}:00.0", f"uuid-{rank}"),))
    return job.call(waiting, group=CUDA, on_stream=True)


def fault(job, ranks, text=ASSERT, at=95.0, groups=(CUDA,)):
    met = GpuFault(at, Failure("AcceleratorError", text), 0, gpu_error(text).is_sticky, groups)
    return job.set(ranks, gpu_faults=(met,))


def raised(job, ranks, text, at=95.0, type="AcceleratorError"):
    return job.set(ranks, left=Departure(at, "exited", failure=Failure(type, text)))


def failure(job, cause, culprits):
    return job.failure(cause, culprits, [CUDA])


@pytest.mark.parametrize("how", [fault, raised])
@pytest.mark.parametrize("text", [ASSERT, ECC, LINK, NO_MEMORY, IN_NCCL])
def test_the_verdict_names_host_gpu_and_next_step(how, text):
    finding = failure(how(scene(), 2, text), Cause.RAISED, [2])
    says(finding, "on node7", "Its GPU: cuda:0 (NVIDIA H100, PCI 0000:3c:00.0, UUID uuid-2).")
    assert_ends_with_next_step(finding.verdict.message)


@pytest.mark.parametrize("how", [fault, raised])
def test_ranks_with_the_same_error_are_all_named(how):
    job = fault(how(scene(), 2, ASSERT, at=NOW - 0.2), 3, at=NOW)
    assert job.findings() == []
    says(job.failure(Cause.RAISED, [2, 3], [CUDA], now=NOW + 0.1), "0000:3c:00.0", "0000:3d:00.0")


@pytest.mark.parametrize("how", [fault, raised])
def test_a_link_error_yields_to_a_fault_at_the_other_end_that_is_seen_later(how):
    failure(fault(how(scene(), [1, 2], LINK), 3, ECC, at=95.1), Cause.RAISED, [3])


def test_the_verdict_on_a_rank_that_left_with_a_working_gpu_is_not_held_back():
    failure(raised(scene(), 2, NO_MEMORY, at=NOW), Cause.RAISED, [2])


def test_a_later_error_yields_to_the_first():
    failure(fault(fault(scene(), 1, ECC, at=97.0), 2), Cause.RAISED, [2])


@pytest.mark.parametrize("how", [fault, raised])
@pytest.mark.parametrize("died_at", [90.0, 95.2])
def test_an_error_yields_to_a_death_even_if_that_is_seen_later(how, died_at):
    failure(how(scene(), 1, LINK).set(3, death=Death(died_at, "SIGKILL")), Cause.DIED, [3])


@pytest.mark.parametrize("signal", ["SIGTERM", "SIGABRT"])
def test_an_error_does_not_yield_to_a_death_that_it_may_have_caused(signal):
    failure(fault(scene(), 1).set(3, death=Death(95.1, signal)), Cause.RAISED, [1])


def test_no_other_rule_decides_while_the_verdict_on_an_error_waits():
    assert fault(scene(), 1, at=NOW - 0.1).set(3, left=Departure(NOW - 0.05, "exited")).findings() == []


def test_a_link_error_yields_to_an_abort_at_the_other_end():
    failure(fault(scene(), 1, LINK).set(3, death=Death(95.1, "SIGABRT")), Cause.DIED, [3])


def test_an_error_yields_to_a_peer_that_left_while_a_call_needed_it():
    failure(fault(scene([0, 1]), 1, LINK).set(3, left=Departure(94.0, "exited")), Cause.EXITED, [3])


def after_a_verdict():
    """Only rank 2 has had the verdict on "pair" so far. It has aborted NCCL."""
    job = scene().group("pair", [1, 2]).group("pair/cuda", [1, 2])
    return job.view(2, "pair", verdict=EARLIER, failed_at=94.0)


def verdict_on_world(job):
    [verdict] = [finding.verdict for finding in job.findings() if CUDA in finding.groups]
    return verdict


def test_an_error_after_a_verdict_passes_that_on():
    assert verdict_on_world(fault(after_a_verdict(), 1)) == EARLIER


def test_a_rank_whose_gpu_has_worked_since_the_verdict_answers_for_its_error():
    job = after_a_verdict().group("own/cuda", [1]).done(1, group="own/cuda", on_stream=True, at=94.5)
    assert verdict_on_world(fault(job, 1)).culprits == (1,)


@pytest.mark.parametrize("text", [NO_MEMORY, ECC])
def test_no_earlier_verdict_explains_a_lack_of_memory_or_an_ecc_error(text):
    assert verdict_on_world(fault(after_a_verdict(), 1, text)).culprits == (1,)


def test_a_link_error_names_nobody_while_a_host_is_silent():
    says(failure(fault(scene(), 1, LINK).silent(3, seconds=2.0), Cause.TRANSPORT, []), "node9", "nvlink")


def test_only_a_sticky_fault_fails_other_groups_and_only_those_that_need_the_rank():
    failure(fault(scene(), 1, groups=()), Cause.RAISED, [1])
    assert fault(scene(), 1, NO_MEMORY, groups=()).findings() == []
    between_others = scene([]).call(0, Kind.RECV, CUDA, peer=2, on_stream=True)
    assert fault(between_others, 1, groups=()).findings() == []
    assert fault(scene([]).call(0), 1, groups=()).findings() == []


def test_an_exception_that_only_quotes_an_error_is_an_ordinary_one():
    finding = failure(raised(scene(), 2, ASSERT, type="WorkerError"), Cause.RAISED, [2])
    says(finding, "rank 2 raised WorkerError", "Its GPU: cuda:0")


def test_ranks_that_pass_an_error_on_in_their_own_words_are_not_named():
    job = raised(fault(scene(), 1), [2, 3], f"rank 1 failed: {ASSERT}", at=95.1, type="RuntimeError")
    failure(job, Cause.RAISED, [1])


def test_an_ended_job_is_explained_in_the_same_words():
    job = fault(scene(), 2)
    assert post_mortem(job.job()) == failure(job, Cause.RAISED, [2]).verdict
    details = "\n".join(describe_rank(job.ranks[2], ended=True))
    assert ASSERT in details and "PCI 0000:3c:00.0" in details


def test_the_time_of_a_fault_moves_to_another_hosts_clock():
    assert translate(fault(scene(), 2).ranks[2], Offset(4.0, 5.0)).gpu_faults[0].at == 100.0
