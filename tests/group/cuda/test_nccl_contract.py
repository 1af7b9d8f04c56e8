"""What the engine relies on in torch's NCCL backend. The double and real NCCL must both pass."""

import weakref

import pytest
import torch
import torch.distributed as dist
from contract_jobs import NAMES, Background, check, mark, stays_false
from gpu_jobs import GPU, is_double, on_gpu
from jobs import die, until

from hangless.compat import _nccl
from hangless.engines.nccl._launching import _is_backend_failure

# Calls and streams.
# NCCL discards a collective without elements. So such a call ends as soon as its stream gets to it.


def calls_synchronously(me):
    me.warm_up()
    if me.rank == 1:
        me.join_when_told()
        return
    tensor, side = on_gpu([2]), torch.cuda.Stream()
    with torch.cuda.stream(side):
        work = me.all_reduce(tensor)
    assert (work is not None) == _nccl._is_rewritten()
    behind = mark(side)
    until(mark().query)
    assert stays_false(behind.query)
    me.tell("join")
    until(behind.query)
    assert tensor.item() == 3


def test_a_synchronous_call_is_only_enqueued_on_the_current_stream(gpus):
    check(gpus, calls_synchronously)


def calls_behind_earlier_work(me):
    me.warm_up()
    if me.rank == 1:
        me.join_when_told()
        return
    tensor, empty, side = on_gpu([2]), on_gpu([]), torch.cuda.Stream()
    with torch.cuda.stream(side):
        me.all_reduce(tensor)
    until(me.all_reduce(empty, is_async=True).is_completed)
    with torch.cuda.stream(side):
        behind = me.all_reduce(empty, is_async=True)
    assert stays_false(behind.is_completed)
    me.tell("join")
    until(behind.is_completed)


def test_an_asynchronous_call_starts_after_the_earlier_work_of_the_current_stream_only(gpus):
    check(gpus, calls_behind_earlier_work)


def calls_from_two_streams(me):
    me.warm_up()
    if me.rank == 1:
        me.join_when_told()
        return
    tensor, empty, side = on_gpu([2]), on_gpu([]), torch.cuda.Stream()
    first = me.all_reduce(tensor, is_async=True)
    with torch.cuda.stream(side):
        second = me.all_reduce(empty, is_async=True)
    until(mark().query)
    until(mark(side).query)
    assert stays_false(first.is_completed, second.is_completed)
    me.tell("join")
    until(second.is_completed)
    assert first.is_completed()


def test_asynchronous_calls_run_one_after_another_on_a_stream_of_the_backend(gpus):
    check(gpus, calls_from_two_streams)


def waits(me):
    me.warm_up()
    if me.rank == 1:
        me.join_when_told()
        return
    tensor, side = on_gpu([2]), torch.cuda.Stream()
    work = me.all_reduce(tensor, is_async=True)
    assert work.get_future().done()
    with torch.cuda.stream(side):
        work.wait()
    behind = mark(side)
    until(mark().query)
    assert stays_false(behind.query, work.is_completed)
    me.tell("join")
    until(behind.query)
    assert work.is_completed() and tensor.item() == 3


def test_wait_holds_up_only_the_current_stream_and_the_future_holds_up_nothing(gpus):
    # The variable would make `wait` block, if the backend read it from `os.environ` or when it connects.
    check(gpus, waits, env={"TORCH_NCCL_BLOCKING_WAIT": "1"})


def receives_alone(me, is_connected):
    me.make_backend()
    (_nccl.connect if is_connected else _nccl.create_communicator)(me.nccl, GPU.index)
    tensor, empty = on_gpu([me.rank]), on_gpu([])

    def pass_on():
        return (me.nccl.group.send if me.rank else me.nccl.group.recv)([tensor], 1 - me.rank, 0)

    pass_on().wait()  # The first one waits on the host, to connect the pair.
    assert tensor.item() == 1
    if me.rank == 1:
        me.hear("send")
        until(pass_on().is_completed)
        return
    message, collective = pass_on(), me.all_reduce(empty, is_async=True)
    if _nccl.has_stream_per_pair(is_connected):
        until(collective.is_completed)
    else:
        assert stays_false(collective.is_completed)
    assert not message.is_completed()
    me.tell("send")
    until(lambda: message.is_completed() and collective.is_completed())


@pytest.mark.parametrize("is_connected", [False, True])
def test_a_lone_receive_holds_up_collectives_unless_its_pair_has_a_stream(gpus, is_connected):
    check(gpus, receives_alone, is_connected)


# Handles.


def drops_its_handle(me):
    me.warm_up()
    if me.rank == 1:
        me.join_when_told()
        return
    tensor = on_gpu([2])
    work = me.all_reduce(tensor, is_async=True)
    work.wait()
    outcome, weak_work, weak_tensor = work.get_future_result(), weakref.ref(work), weakref.ref(tensor)
    del tensor
    assert weak_work() is work and weak_tensor() is not None
    del work
    assert weak_work() is None and weak_tensor() is None
    assert stays_false(outcome.done)
    me.tell("join")
    until(outcome.done)
    assert not outcome.value() and not _nccl.has_failed(outcome)


def test_after_wait_only_the_handle_keeps_the_outputs_and_the_outcome_comes_without_it(gpus):
    check(gpus, drops_its_handle)


# Connecting and splitting.


def creates(me, is_connected):
    create = _nccl.connect if is_connected else _nccl.create_communicator
    if me.rank == 1:
        me.hear("come")
    me.make_backend()
    assert not _nccl.communicator_address(me.nccl, GPU.index) and not _nccl.is_nonblocking(me.nccl)
    creating = Background(create, me.nccl, GPU.index)
    if me.rank == 0:
        assert stays_false(creating.has_ended)
        me.tell("come")
    creating.result()
    assert me.nccl.backend._comm_ptr()
    if me.rank == 0:  # If this sent anything, the ranks would be out of step below.
        _nccl.create_communicator(me.nccl, GPU.index)
    assert [me.sum_of(1), me.sum_of(2)] == [2, 4]


@pytest.mark.parametrize("is_connected", [False, True])
def test_a_backend_waits_for_its_peers_only_to_create_the_communicator(gpus, is_connected):
    check(gpus, creates, is_connected)


def splits(me, members):
    me.make_backend()
    _nccl.connect(me.nccl, GPU.index)
    own, names = members if me.rank in members else [], NAMES._replace(name="child", members=members)
    if me.rank == 1:
        me.hear("come")
    with _nccl.environment.disarmed():
        splitting = Background(_nccl.split_nccl, me.nccl, GPU.index, me.store("child"), own, names, None)
        if me.rank == 0:
            assert stays_false(splitting.has_ended)
            me.tell("come")
        child = splitting.result()
    assert (child is not None) == bool(own)
    if child:
        assert child.backend._comm_ptr() and child.backend.rank() == members.index(me.rank)
        child.group.allreduce([tensor := on_gpu([1])]).wait()
        assert tensor.item() == len(members)
    me.warm_up()  # The parent still works, and neither rank needs the child any more.
    if child:
        child.backend.abort()


@pytest.mark.parametrize("members", [[1, 0], [0]])
def test_a_split_needs_all_ranks_and_gives_a_connected_child(gpus, members):
    check(gpus, splits, members)


# Failures. Unless it dies, rank 1 stays alive and makes no call.


def assert_refuses_calls(group):
    with pytest.raises(RuntimeError) as caught:
        group.allreduce([on_gpu([1])])
    if not isinstance(caught.value, dist.DistBackendError):  # Then only its text tells what it is.
        assert _nccl._is_rewritten() and _is_backend_failure(caught.value), caught.value


def revokes_its_first_collective(me):
    me.make_backend()
    _nccl.create_communicator(me.nccl, GPU.index)
    if me.rank == 0:
        calling = Background(me.all_reduce, on_gpu([1]))
        assert stays_false(calling.has_ended)
        assert _nccl.revoke(_nccl.communicator_address(me.nccl, GPU.index))
        until(calling.has_ended)
        assert isinstance(calling.error, RuntimeError | None), calling.error
        me.abort()


def test_the_first_collective_waits_on_the_host_until_a_revoke(gpus):
    check(gpus, revokes_its_first_collective)


def launch_a_stuck_call(me):
    """Returns its handle, and an event behind it."""
    work = me.all_reduce(on_gpu([1]), is_async=True)
    work.wait()
    behind = mark()
    assert stays_false(behind.query, work.is_completed)
    return work, behind


def revokes_a_stuck_call(me):
    me.warm_up()
    if me.rank == 0:
        _, behind = launch_a_stuck_call(me)
        assert _nccl.revoke(_nccl.communicator_address(me.nccl, GPU.index))
        until(behind.query)
        assert_refuses_calls(me.nccl.group)
        me.abort()


def test_a_revoke_frees_a_stuck_stream_and_an_abort_can_follow(gpus):
    check(gpus, revokes_a_stuck_call)


def aborts_a_stuck_call(me):
    me.warm_up()
    if me.rank == 0:
        nccl, (work, behind) = me.nccl, launch_a_stuck_call(me)
        me.abort()
        until(behind.query)
        assert work.is_completed()
        outcome = work.get_future_result()
        until(outcome.done)
        # The older backend takes the end of the kernel for a success, though the output is garbage.
        assert _nccl.has_failed(outcome) == bool(_nccl.error_of(nccl)) == _nccl._is_rewritten()
        assert_refuses_calls(nccl.group)


def test_an_abort_frees_a_stuck_stream_and_completes_the_handle(gpus):
    check(gpus, aborts_a_stuck_call)


def loses_its_peer(me):
    me.warm_up()
    if me.rank == 1:
        me.hear("die")
        me.tell("done")
        die()
    work, behind = launch_a_stuck_call(me)
    me.tell("die")
    if is_double():  # Real ranks on one GPU talk through sockets, and so notice. The double must be told.
        me.nccl.backend.error = type(me.nccl.backend.error).COMM_ERROR
    until(lambda: _nccl.error_of(me.nccl))
    assert work.is_completed() and _nccl.has_failed(work.get_future_result())
    assert stays_false(behind.query)
    me.abort()
    until(behind.query)


def test_after_a_peers_death_the_disarmed_watchdog_only_notes_the_error(gpus):
    check(gpus, loses_its_peer, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}, ranks=[0])
