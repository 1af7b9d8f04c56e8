"""A training script for the Trainer of transformers that knows nothing of hangless."""

from common import Model, report, samples
from transformers import Trainer, TrainingArguments

model = Model()
arguments = TrainingArguments(
    "output", use_cpu=True, ddp_backend="gloo", num_train_epochs=1, learning_rate=0.01, report_to=[]
)
Trainer(model, arguments, train_dataset=samples()).train()
report(model)
