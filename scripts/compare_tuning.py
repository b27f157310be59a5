"""What `tune` is worth on few-shot classifiers, beside cross-validation: docs/which-prior.md.

    python scripts/compare_tuning.py EMBEDDINGS.npz

The file holds `X`, an embedding a row, and `y`, each row's class, with 35 rows or more to a class.
A task tells two classes apart. Past tasks use the first two thirds of the classes, and new tasks
the rest.
"""

import sys
import time
import warnings

import numpy as np
import torch
from torch import Tensor

import torchbounds as tb

ROWS, SEEN, TASKS, FOLDS = 35, 20, 300, 5  # The first two count rows of each class.
SCALES = 2.0 ** np.arange(-1, 8)


def draw_tasks(x: Tensor, y: np.ndarray, classes: np.ndarray) -> Tensor:
    """Inputs (tasks, rows, n), whose targets are 0, 1, 0, 1, …"""
    random = np.random.default_rng(0)
    pairs = [random.choice(classes, 2, replace=False) for _ in range(TASKS)]
    rows = [[random.permutation(np.flatnonzero(y == c))[:ROWS] for c in pair] for pair in pairs]
    return x[np.array(rows).transpose(0, 2, 1).reshape(TASKS, -1)]


def targets_of(x: Tensor) -> Tensor:
    return (torch.arange(x.shape[1]) % 2).double()


def mode(x: Tensor, scale: float) -> Tensor:
    """Logistic regression with weight decay 1/scale², by Newton's method on the rows."""
    kernel, dual = scale**2 * x @ x.mT, torch.zeros_like(x[..., 0])
    for _ in range(25):
        chance = (kernel @ dual[..., None])[..., 0].sigmoid()
        jacobian = torch.eye(x.shape[1]) + (chance * (1 - chance))[..., None] * kernel
        dual = dual + torch.linalg.solve(jacobian, targets_of(x) - chance - dual)
    return scale**2 * (dual[:, None] @ x)[:, 0]


def log_loss(theta: Tensor, x: Tensor) -> Tensor:
    return -tb.Logistic().log_prob(targets_of(x), x @ theta[..., None]).mean(1)


def cross_validated_loss(seen: Tensor, unseen: Tensor) -> float:
    """Each task chooses its own scale, by folds of its own rows."""
    folds = torch.arange(seen.shape[1]) // 2 % FOLDS
    scores = [
        sum(log_loss(mode(seen[:, folds != k], s), seen[:, folds == k]) for k in range(FOLDS))
        for s in SCALES
    ]
    losses = torch.stack([log_loss(mode(seen, s), unseen) for s in SCALES])
    return losses.gather(0, torch.stack(scores).argmin(0)[None]).mean().item()


def learner_loss(x: Tensor, scale: float) -> float:
    """The prior is the same in every direction, so the span of the rows is all that matters."""
    x = torch.linalg.qr(x.mT).R.mT
    learner = tb.Learner(tb.Gaussian(scale), tb.Logistic(), features=x.shape[-1])
    order = torch.rand(x.shape[:2], generator=torch.Generator().manual_seed(0)).argsort(1)
    for rows in order.T:
        learner.update(x[torch.arange(len(x)), rows], targets_of(x)[rows])
    return learner.log_loss.mean().item()


def print_speed(theta: Tensor, x: Tensor) -> None:
    rows = torch.arange(2000) % len(x)
    theta, x = theta.float()[rows], x.float()[rows]
    arguments = tb.Gaussian(4.0), theta, tb.Design.from_inputs(x, tb.Logistic())
    work = {
        "read": x.sum,
        "bound": lambda: tb.regret_bound(*arguments, method="tight"),
        "tune": lambda: tb.tune(*arguments, method="tight"),
    }
    seconds = dict.fromkeys(work, np.inf)
    for name in [*work] * 3:
        start = time.perf_counter()
        work[name]()
        seconds[name] = min(seconds[name], time.perf_counter() - start)
    reads = {name: round(value / seconds["read"]) for name, value in seconds.items()}
    print(f"For inputs {tuple(x.shape)}: a bound is {reads['bound']} reads, tune {reads['tune']}")


def main(path: str) -> None:
    warnings.filterwarnings("ignore", ".*better than guessing")
    file = np.load(path)
    x, y, classes = torch.tensor(file["X"]).double(), file["y"], np.unique(file["y"])
    x = torch.nn.functional.normalize(x - x.mean(0))
    past, new = (draw_tasks(x, y, part) for part in np.split(classes, [len(classes) * 2 // 3]))
    seen, unseen = new[:, : 2 * SEEN], new[:, 2 * SEEN :]
    ball, known = tb.Design.ball(2 * SEEN, tb.Logistic()), past[:, : 2 * SEEN]
    designs = [("ball", ball, "exact"), ("ball", ball, "tight")]
    designs.append(("inputs", tb.Design.from_inputs(known, tb.Logistic()), "tight"))
    print("| Past penalty | Design | Bound | Scale | Learner's loss | Mode's test loss |")
    for inverse_penalty in 10, 100, 1000:
        theta = mode(past, inverse_penalty**0.5)
        for name, design, method in designs:
            tuned = tb.tune(tb.Gaussian(1.0), theta, design, method=method)
            scale = tuned.prior.scale.item()  # type: ignore[attr-defined]
            test_loss = log_loss(mode(seen, scale), unseen).mean()
            print(
                f"| 1/{inverse_penalty} | {name}, `{method}` | {tuned.objective:.1f} | {scale:.1f} "
                f"| {learner_loss(seen, scale):.1f} | {test_loss:.3f} |"
            )
    print(f"Cross-validated, the mode's test loss is {cross_validated_loss(seen, unseen):.3f}")
    print(
        "The learner's loss by scale:", {float(s): round(learner_loss(seen, s), 1) for s in SCALES}
    )
    print_speed(mode(past, 10.0), known)


if __name__ == "__main__":
    main(sys.argv[1])
