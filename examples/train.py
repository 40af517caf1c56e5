"""Data-parallel training with torch.distributed, which survives the death of a rank. It needs torch.

The ranks are a gang: they get their CPUs together, and `one_for_all` restarts them together, because a
process group cannot take in a new member. To show that, rank 1 is killed partway through.
"""

import itertools
import os
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import trio

import actors
import runtime

RANKS = 2
STEPS = 40
CHECKPOINT_EVERY = 10
KILLED_AT_STEP = 25


class Result(NamedTuple):
    first_step: int
    weight: float
    bias: float


class Trainer(actors.Actor):
    def __init__(self, rank: int, folder: Path) -> None:
        self.rank = rank
        self.folder = folder  # With several machines, this must be storage that they share.

    @actors.blocking
    def train(self, attempt: int) -> Result | None:
        """Train from the last checkpoint. Return None if that fails."""
        try:
            return self._train(attempt)
        except RuntimeError as error:  # This is what gloo raises when it loses a peer.
            print(f"Rank {self.rank} gives up: {error}")
            actors.exit()  # The process group is broken, so have the supervisor restart every rank.
            return None

    def _train(self, attempt: int) -> Result:
        import torch
        import torch.distributed as dist

        # Each attempt meets at a new file, so that it finds no addresses of dead ranks.
        meeting = (self.folder / f"meeting-{attempt}").as_uri()
        dist.init_process_group("gloo", init_method=meeting, rank=self.rank, world_size=RANKS)

        x = torch.linspace(-1, 1, 64)[self.rank :: RANKS, None]
        y = 3 * x + 2
        model = torch.nn.Linear(1, 1)
        for parameter in model.parameters():
            torch.nn.init.zeros_(parameter)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.8)
        first, checkpoint = 0, self.folder / "checkpoint.pt"
        if checkpoint.exists():
            first, weights, momentum = torch.load(checkpoint)
            model.load_state_dict(weights)
            optimizer.load_state_dict(momentum)

        parallel = torch.nn.parallel.DistributedDataParallel(model)
        for step in range(first, STEPS):
            if (attempt, self.rank, step) == (1, 1, KILLED_AT_STEP):
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(parallel(x), y).backward()
            optimizer.step()
            if self.rank == 0 and (step + 1) % CHECKPOINT_EVERY == 0:
                # Write and then rename, so that a death never leaves half a checkpoint.
                unfinished = checkpoint.with_suffix(".part")
                torch.save((step + 1, model.state_dict(), optimizer.state_dict()), unfinished)
                unfinished.replace(checkpoint)
        dist.destroy_process_group()
        return Result(first, model.weight.item(), model.bias.item())


async def train_once(ranks: list[Trainer], attempt: int) -> list[Result]:
    """Return each rank's result. If a rank fails, wait until all of them have died, and return no results."""
    incarnations = [(await actors.info(rank)).incarnation for rank in ranks]
    results = []

    async def run(rank: Trainer) -> None:
        with suppress(actors.ActorDied):
            if result := await rank.train(attempt):
                results.append(result)
                return
        nursery.cancel_scope.cancel()  # The other ranks may be waiting for this one.

    async with trio.open_nursery() as nursery:
        for rank in ranks:
            nursery.start_soon(run, rank)
    if len(results) == len(ranks):
        return results
    for rank, incarnation in zip(ranks, incarnations, strict=True):
        await actors.wait_dead(rank, incarnation=incarnation)
    return []


async def main(folder: Path) -> None:
    loopback = runtime.Env(env_vars={"GLOO_SOCKET_IFNAME": "lo"})  # Leave this out on several machines.
    async with (
        runtime.open_cluster(cpus=RANKS) as cluster,
        cluster.reserve([{"CPU": 1}] * RANKS) as slots,
        cluster.open_supervisor("one_for_all", max_restarts=3, within=3600) as supervisor,
    ):
        ranks = [
            await supervisor.spawn(Trainer, each.index, folder, slot=each, env=loopback) for each in slots
        ]
        for attempt in itertools.count(1):
            if results := await train_once(ranks, attempt):
                break
            print(f"Attempt {attempt} lost a rank, so all the ranks restart in their slots")
        for first, weight, bias in results:
            print(f"Trained steps {first} to {STEPS}: y = {weight:.4f} x + {bias:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        trio.run(main, Path(temporary))
