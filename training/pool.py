"""A bounded pool of subjects on the training device. A cohort that does not fit rotates through it."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, islice

import torch

from ptrt.runtime.catalogue.subjects import Subject
from ptrt.runtime.core.tasks import CONTRASTS
from ptrt.runtime.core.threads import granted_threads
from ptrt.training.subjects import CANVAS, Block, load_block

CPU_POOL_BYTES = 7 * 2**29
GPU_POOL_SHARE = 0.25
STEPS_PER_SWAP = 10


class Pool:
    """Its tensors never move, so a captured CUDA graph sees each new subject."""

    def __init__(
        self,
        subjects: list[Subject],
        depth: int,
        device: torch.device,
        seed: int = 0,
        load: Callable[[Subject, int, int], Block] = load_block,
    ) -> None:
        on_gpu = device.type == "cuda"
        budget = GPU_POOL_SHARE * torch.cuda.mem_get_info(device)[0] if on_gpu else CPU_POOL_BYTES
        shape = (depth, len(CONTRASTS) + 1, *CANVAS)
        slots = min(len(subjects), max(1, int(budget // (2 * math.prod(shape)))))
        self.planes = torch.zeros((slots, *shape), dtype=torch.float16, device=device)
        self.levels = torch.zeros((slots, len(CONTRASTS), 3), device=device)
        self.present = torch.zeros((slots, len(CONTRASTS)), dtype=torch.bool, device=device)
        self.healthy = torch.zeros(slots, dtype=torch.bool, device=device)
        self.bounds = torch.zeros((slots, depth, 2, 2), device=device)
        """The first and last row, then column, of each slice's tissue."""
        self.odds = torch.zeros((slots, depth), device=device)
        self.left_out: set[str] = set()
        """Why some scans that were read are not here."""
        self.rotates = slots < len(subjects)
        self.names = [""] * slots

        self._load, self._depth, self._swaps, self._swap_at = load, depth, 0, 0
        self._upcoming = _shuffled_forever(subjects, seed)
        workers = min(8, granted_threads())
        self._loader = ThreadPoolExecutor(workers)
        self._loading: deque[tuple[str, Future[Block]]] = deque()
        self._left_to_request = float("inf") if self.rotates else slots
        try:
            self._request(workers)
            for _ in range(slots):
                self._swap()
        except BaseException:
            self.close()
            raise

    def _request(self, blocks: int) -> None:
        for subject, phase in islice(self._upcoming, int(min(blocks, self._left_to_request))):
            self._loading.append((subject.name, self._loader.submit(self._load, subject, self._depth, phase)))
            self._left_to_request -= 1

    def _swap(self) -> None:
        slot = self._swaps % len(self.planes)
        self.names[slot], loading = self._loading.popleft()
        block = loading.result()
        self._request(1)
        self.left_out.update(block.left_out)
        self._swaps += 1
        self.planes[slot], self.levels[slot] = torch.from_numpy(block.planes), torch.from_numpy(block.levels)
        self.present[slot], self.healthy[slot] = torch.from_numpy(block.present), block.healthy
        tissue = self.planes[slot, :, block.present.nonzero()[0].tolist()].amin(dim=1) > 0
        self.odds[slot] = tissue.sum((1, 2)) ** 0.75
        for axis, occupied in enumerate((tissue.any(2).byte(), tissue.any(1).byte())):
            self.bounds[slot, :, axis, 0] = occupied.argmax(1)
            self.bounds[slot, :, axis, 1] = occupied.shape[1] - 1 - occupied.flip(1).argmax(1)

    def refresh(self, step: int) -> None:
        """Replace the oldest subject, if it is time and the next has been read."""
        if self.rotates and step >= self._swap_at and self._loading[0][1].done():
            self._swap_at = step + STEPS_PER_SWAP
            self._swap()

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)


def _shuffled_forever(subjects: list[Subject], seed: int) -> Iterator[tuple[Subject, int]]:
    rng = random.Random(seed)
    for _ in count():
        yield from ((subject, rng.randrange(2)) for subject in rng.sample(subjects, len(subjects)))
