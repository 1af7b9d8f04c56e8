"""The job as one replica of torchft. Each replica has its own torchrun, which starts it again.

The survivor goes on alone while the other replica is away, and later sends it the state.
Steps are therefore counted from the moment at which both work together again.
"""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torchft
from journal import RANKS, STEPS_APART
from torchft.checkpointing.pg_transport import PGTransport
from workload import Trainer, forward, make_model, make_optimizer

TUNED = {"heartbeat_interval": timedelta(milliseconds=20)}


def make_manager(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, trainer: Trainer
) -> torchft.Manager:
    def load(state: dict) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    group = torchft.ProcessGroupGloo()
    return torchft.Manager(
        group,
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        replica_id=f"replica{trainer.rank}",
        hostname="127.0.0.1",
        # The default is an HTTP server, which cannot be kept to the loopback interface.
        checkpoint_transport=PGTransport(group, timedelta(seconds=60), torch.device("cpu")),
        **(TUNED if trainer.plan.is_tuned else {}),
    )


def average_gradients(manager: torchft.Manager, model: torch.nn.Module) -> None:
    """Stands in for torchft's DDP, whose hook fails an assertion in the survivor when Gloo loses a peer."""
    gradients = [parameter.grad for parameter in model.parameters()]
    bucket = torch.cat([gradient.flatten() for gradient in gradients])
    manager.allreduce(bucket).wait()
    for gradient, part in zip(gradients, bucket.split([each.numel() for each in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))


def is_over(trainer: Trainer, step: int) -> bool:
    """Whether all faults came before this step. Both replicas get the same answer, whichever asks first."""
    return sum(fault.step < step for fault in trainer.journal.faults()) == len(trainer.plan.faults)


def main(folder: Path, replica: int) -> None:
    trainer = Trainer(folder, replica)
    model = make_model()
    optimizer = make_optimizer(model)
    manager = make_manager(model, optimizer, trainer)
    guarded_optimizer = torchft.Optimizer(manager, optimizer)
    steps_together = 0
    while steps_together < STEPS_APART or not is_over(trainer, manager.current_step()):
        step = manager.current_step()
        guarded_optimizer.zero_grad()
        loss = forward(model, replica, step)
        if steps_together == STEPS_APART:
            trainer.fail_if_victim(step)
        loss.backward()
        average_gradients(manager, model)
        guarded_optimizer.step()
        contributors = manager.num_participants() if manager.current_step() == step + 1 else 0
        if contributors:
            trainer.journal.add("step", replica, step, contributors=contributors)
        steps_together = steps_together + 1 if contributors == RANKS else 0
    trainer.finish(model, manager.current_step())
    manager.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
