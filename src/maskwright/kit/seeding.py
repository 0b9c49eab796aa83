"""Seeds, and the state of the global generators."""

import os
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from maskwright.support.processes import rank


def _mix(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def seed_everything(seed: int, *, deterministic: bool = False, per_process: bool = False) -> None:
    """Seed Python, NumPy and torch on every device.

    With `per_process`, each process gets a stream of its own, as dropout and augmentation need.
    With `deterministic`, torch uses only repeatable algorithms, and raises on an operation that has none.
    Ask for that before the first use of CUDA, because cuBLAS reads its setting once.
    """
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed is {seed}; it must be from 0 to 2**32 - 1")
    if per_process and rank():
        seed = _mix(seed, rank())
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if deterministic:
        if os.environ.get("CUBLAS_WORKSPACE_CONFIG") not in (":4096:8", ":16:8"):
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True
        torch.backends.mkldnn.deterministic = True  # type: ignore[assignment]
        torch.use_deterministic_algorithms(True)


def seed_worker(worker: int) -> None:
    """A DataLoader's `worker_init_fn`: a stream of its own for each worker, process and epoch."""
    seed_everything(_mix(torch.initial_seed(), worker, int(os.environ.get("RANK", rank()))))


class RandomState:
    """The global generators of Python, NumPy and torch, as one object for a checkpoint."""

    per_process = True

    def state_dict(self) -> dict[str, Any]:
        kind, keys, *rest = np.random.get_state(legacy=True)
        state = {
            "python": random.getstate(),
            "numpy": (kind, np.asarray(keys).tolist(), *rest),
            "torch": torch.get_rng_state(),
        }
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
        if torch.backends.mps.is_available():
            state["mps"] = torch.mps.get_rng_state()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])
        if "mps" in state and torch.backends.mps.is_available():
            torch.mps.set_rng_state(state["mps"])
