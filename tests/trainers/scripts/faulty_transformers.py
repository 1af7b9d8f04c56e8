"""A script for the Trainer of transformers, in which rank 0 commits the fault that the argument names."""

from common import Model, batches, is_faulty, samples
from transformers import Trainer, TrainerCallback, TrainingArguments


class OnOneRank(TrainerCallback):
    def on_step_end(self, arguments, state, control, **others):
        if state.global_step != 2:
            return
        if is_faulty("evaluation"):
            trainer.evaluate()  # evaluation
        if is_faulty("checkpoint"):
            trainer.accelerator.wait_for_everyone()  # checkpoint
            trainer.save_model()
        if is_faulty("early stop"):
            control.should_training_stop = True


class OwnBatches(Trainer):
    def get_train_dataloader(self):
        return batches()


arguments = TrainingArguments("output", use_cpu=True, ddp_backend="gloo", num_train_epochs=1, report_to=[])
trainer = OwnBatches(Model(), arguments, eval_dataset=samples(), callbacks=[OnOneRank()])
trainer.train()  # training
trainer.evaluate()  # afterwards
