import numpy as np
import pandas as pd
import pytest

from tests.report.reading import FEATURE, TARGET
from torchbounds.data.tasks import Tasks
from torchbounds.fitting.fit import fit
from torchbounds.io import atomic
from torchbounds.report.page import write_report


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    """A reported fit, with a comparison and an audit, in which every name is markup."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("fit") / "<i>run"
    task, x = np.repeat(range(40), 8), random.normal(size=320)
    y = random.normal(size=40)[task] + random.normal(2, 0.5, 40)[task] * x + random.normal(size=320)
    frame = pd.DataFrame({"<b>task": task, FEATURE: x, TARGET: y})
    tasks = Tasks.from_frame(frame, task="<b>task", target=TARGET)
    result = fit(tasks, "linear", covariance="diagonal", noise="pooled", run=folder)
    results = [
        {"name": "fitted", "log_loss": 12.5, "difference": 0.0, "standard_error": 0.0},
        {"name": "<u>rival", "log_loss": 14.0, "difference": 1.5, "standard_error": 0.25},
    ]
    atomic.write_json(folder / "comparison.json", {"results": results, "verdict": "It helped."})
    curve = {"horizon": [1, 10], "regret": [0.2, 1.9], "bound": [0.4, 1.8]}
    atomic.write_json(folder / "audit.json", {"violations": 1, "summary": "Once.", "curve": curve})
    write_report(folder)
    return result
