"""The state of the process's global random generators."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch


def state_of_generators() -> dict[str, Any]:
    version, words, next_gaussian = random.getstate()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "numpy": np.random.get_state(legacy=False),
        "random": (version, np.array(words, np.uint32), next_gaussian),
    }


def restore_generators(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    if state["cuda"] and torch.cuda.is_available():
        torch.cuda.init()  # Or torch would put off what follows, and a pending seed could come after it.
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    np.random.set_state(state["numpy"])
    version, words, next_gaussian = state["random"]
    random.setstate((version, tuple(words.tolist()), next_gaussian))
