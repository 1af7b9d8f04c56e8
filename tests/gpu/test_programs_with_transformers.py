"""A script for the `Trainer` of transformers, which makes the group itself."""

import os
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from program_jobs import SLOW_JOB_LIMIT, TEST_LIMIT, UNCHANGED_SCRIPT
from program_parts import SIZE
from torch.testing import assert_close

pytestmark = [pytest.mark.uses_dynamo, pytest.mark.timeout(TEST_LIMIT), pytest.mark.slow_program]

STEPS = 3
RATE = 0.1
IGNORED = -100


def tiny_gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 8, "vocab_size": 32}
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **no_dropout))


def loss_alone(tokens):
    """The loss after one process has trained on all the rows."""
    model = tiny_gpt().to(tokens.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return model(tokens, labels=tokens).loss.item()


def uses_the_trainer(rank, device):
    os.environ["HF_HUB_OFFLINE"] = "1"
    # Not at the top: this import may start CUDA, which the fork server must not do.
    from transformers import Trainer, TrainingArguments

    tokens = torch.arange(32).reshape(4, 8)
    labels = tokens.clone()
    labels[:, 0] = IGNORED  # No token predicts the first, but the Trainer would count it in the mean.
    rows = [{"input_ids": row, "labels": label} for row, label in zip(tokens, labels, strict=True)]
    on_cpu = {"use_cpu": True, "ddp_backend": "gloo"} if device.type == "cpu" else {}
    arguments = TrainingArguments(
        "output",
        per_device_train_batch_size=len(rows) // SIZE,  # Each step has all the rows, in whatever order.
        per_device_eval_batch_size=len(rows) // SIZE,
        num_train_epochs=STEPS,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        average_tokens_across_devices=False,
        eval_strategy="epoch",
        save_steps=2,
        report_to=[],
        disable_tqdm=True,
        **on_cpu,
    )
    trainer = Trainer(tiny_gpt(), arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    assert_close(loss, loss_alone(tokens.to(device)), rtol=1e-3, atol=0)
    return {"loss": loss, "backend": str(dist.get_backend())}


@pytest.mark.skipif(
    not (find_spec("transformers") and find_spec("accelerate")), reason="needs transformers and accelerate"
)
def test_the_trainer_of_transformers(programs):
    programs.compare(uses_the_trainer, modes=UNCHANGED_SCRIPT, makes_own_group=True, limit=SLOW_JOB_LIMIT)
