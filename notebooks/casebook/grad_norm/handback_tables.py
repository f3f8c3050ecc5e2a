"""Reads the runs of notebook 04. A run is a table of `handback.train`'s rows, indexed by seed and step."""

from typing import Any

import numpy as np
import pandas as pd

from casebook.grad_norm.handback import MINI_BATCHES


def as_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(rows).set_index(["seed", "step"])


def outcome(run: pd.DataFrame) -> pd.DataFrame:
    """For each seed: the peak norm of the first 10 steps and of the second half, and the last 10 rewards."""
    norms, rewards = run.grad_norm.unstack("seed"), run.reward.unstack("seed")
    columns = {
        "peak norm, first 10 steps": norms.head(10).max(),
        "peak norm, second half": norms.iloc[len(norms) // 2 :].max(),
        "final reward": rewards.tail(10).mean(),
    }
    return pd.DataFrame(columns)


def follows(run: pd.DataFrame, reference: pd.DataFrame) -> bool:
    """Whether every step has the reference's reward and gradient norm."""
    metrics = ["reward", "grad_norm"]
    return np.allclose(run[metrics], reference[metrics], rtol=1e-5, atol=1e-7)


def stale_share(run: pd.DataFrame) -> float:
    """The share of wrong old log-probs. In the first mini-batch they must equal the loss's own, on any device."""
    old, new = np.stack(run.old_log_probs), np.stack(run.log_probs)
    first = old.shape[1] // MINI_BATCHES
    return float(np.mean(np.abs(old - new)[:, :first] > 1e-3))
