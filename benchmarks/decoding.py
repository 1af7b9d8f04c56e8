"""Tokens a second of a tensor-parallel decoder on 2 ranks, on hangless and on Gloo in the same processes.

Each rank has half of every layer's heads and hidden units, and half of the vocabulary. So a token needs two
all-reduces for each layer, and one all-gather of the logits. The weights are random.
"""

import argparse
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from hangless.cli.bench._jobs import BACKENDS, run_job
from hangless.cli.bench._machine import describe_machine
from hangless.cli.bench._monitors import await_monitor
from hangless.cli.bench._sizes import format_size

RANKS = 2
WORDS = 4096
WIDTH = 1024
HEADS = 16
LAYERS = 4
TOKENS = 16
"""How many tokens each sequence gets in one round."""
BATCHES = (1, 8, 64)


def weights(outputs: int, inputs: int, generator: torch.Generator) -> Tensor:
    return torch.randn(outputs, inputs, generator=generator) / inputs**0.5


def summed(partial: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    if group:
        dist.all_reduce(partial, group=group)
    return partial


class Layer:
    """One rank's half of a transformer layer."""

    def __init__(self, generator: torch.Generator) -> None:
        self.attention_in = weights(3 * WIDTH // RANKS, WIDTH, generator)
        self.attention_out = weights(WIDTH, WIDTH // RANKS, generator)
        self.up = weights(4 * WIDTH // RANKS, WIDTH, generator)
        self.down = weights(WIDTH, 4 * WIDTH // RANKS, generator)

    def step(self, state: Tensor, cache: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        """Advances each sequence by a token. `cache` has the keys and values up to and with that token's."""
        projected = functional.linear(functional.rms_norm(state, [WIDTH]), self.attention_in)
        query, key, value = projected.view(len(state), 3, HEADS // RANKS, -1).unbind(1)
        keys, values = cache
        keys[:, :, -1] = key
        values[:, :, -1] = value
        attended = functional.scaled_dot_product_attention(query.unsqueeze(2), keys, values).flatten(1)
        state = state + summed(functional.linear(attended, self.attention_out), group)
        hidden = functional.gelu(functional.linear(functional.rms_norm(state, [WIDTH]), self.up))
        return state + summed(functional.linear(hidden, self.down), group)


class Decoder:
    """One rank's half of the model."""

    def __init__(self, rank: int) -> None:
        self.embedding = torch.randn(WORDS, WIDTH, generator=torch.Generator().manual_seed(RANKS))
        own = torch.Generator().manual_seed(rank)
        self.layers = [Layer(own) for _ in range(LAYERS)]
        self.head = weights(WORDS // RANKS, WIDTH, own)

    def generate(self, batch: int, group: dist.ProcessGroup | None) -> list[list[int]]:
        """Decodes greedily. Without a group it does the same work, but leaves out all communication."""
        caches = torch.empty(LAYERS, 2, batch, HEADS // RANKS, TOKENS, WIDTH // HEADS)
        logits = [torch.zeros(batch, WORDS // RANKS) for _ in range(RANKS)]
        tokens = [torch.arange(batch)]
        for position in range(TOKENS):
            state = self.embedding[tokens[-1]]
            for layer, cache in zip(self.layers, caches, strict=True):
                state = layer.step(state, cache[..., : position + 1, :], group)
            own = functional.linear(functional.rms_norm(state, [WIDTH]), self.head)
            if group:
                dist.all_gather(logits, own, group)
            tokens.append(torch.cat(logits, 1).argmax(1))
        return torch.stack(tokens).tolist()


def take_turns(
    rank: int, world_size: int, init_method: str, batch: int, rounds: int
) -> tuple[dict[str, list[float]], dict[str, list[list[int]]]]:
    torch.set_num_threads(1)
    dist.init_process_group("hangless", init_method, rank=rank, world_size=world_size)
    groups = {backend: dist.new_group(backend=backend) for backend in BACKENDS} | {"alone": None}
    decoder = Decoder(rank)
    await_monitor()
    seconds: dict[str, list[float]] = {name: [] for name in groups}
    tokens = {}
    for _ in range(1 + rounds):
        for name, group in groups.items():
            dist.barrier()
            began = time.perf_counter()
            tokens[name] = decoder.generate(batch, group)
            seconds[name].append(time.perf_counter() - began)
    dist.barrier()
    dist.destroy_process_group()
    return {name: times[1:] for name, times in seconds.items()}, tokens  # The first round is a warm-up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    print(f"{describe_machine()}\n{LAYERS} layers of width {WIDTH} in float32, on {RANKS} ranks")
    print(f"Tokens a second: slowest rank, median of {rounds} rounds\n")
    print(" batch  all_reduce    Gloo  hangless  ours / Gloo  no communication")
    for batch in BATCHES:
        times, tokens = zip(*run_job(take_turns, RANKS, batch, rounds), strict=True)
        if any(rank[backend] != tokens[0]["gloo"] for rank in tokens for backend in BACKENDS):
            sys.exit(f"the ranks or the backends chose different tokens for a batch of {batch}")
        gloo, ours, alone = (
            batch * TOKENS / statistics.median(map(max, *(rank[name] for rank in times)))
            for name in (*BACKENDS, "alone")
        )
        size = format_size(batch * WIDTH * 4)
        print(f"{batch:>6}{size:>12}{gloo:>8.0f}{ours:>10.0f}{ours / gloo:>12.2f}x{alone:>18.0f}")


if __name__ == "__main__":
    main()
