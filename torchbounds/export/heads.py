"""A prior for few-shot heads, as the linear map after which the weights are N(0, I)."""

import hashlib

from torchbounds.fitting.heads.model import NO_BOUND, read_prior
from torchbounds.runs.ownership import FACTOR
from torchbounds.runs.stored import Stored

_OPENING = """\
# A prior for few-shot heads from torchbounds, on {features:,} features in the order of the fit.
# {no_bound}. The matrix is read from the run, so keep that file.
import hashlib

{imports}

scale_tril = np.load({path!a})
digest = "{digest}"
if hashlib.sha256(scale_tril.tobytes()).hexdigest() != digest:
    raise ValueError("the run's scale_tril.npy is damaged, or has been replaced")
"""

_SKLEARN = """\


class Head(LogisticRegression):
    def fit(self, X, y):
        # With two classes it fits their difference, which has twice the variance.
        self.C = 2.0 if len(np.unique(y)) == 2 else 1.0
        return super().fit(X, y)


# prior.fit(X, y) finds the posterior's mode. Each class's intercept and weights are
# prior[-1].coef_ @ scale_tril.T.
prior = make_pipeline(
    FunctionTransformer(lambda X: scale_tril[0] + np.asarray(X) @ scale_tril[1:]),
    Head(fit_intercept=False, solver="newton-cg", tol=1e-12, max_iter=1000),
)
"""

_TORCH = """\

# Put nn.Linear({weights}, classes, bias=False) after this map. The posterior's mode minimises the
# summed cross-entropy plus half the squared norm of that head's weight.
prior = torch.nn.Linear({features}, {weights}, dtype=torch.float64).requires_grad_(False)
prior.weight.copy_(torch.from_numpy(scale_tril[1:].T))
prior.bias.copy_(torch.from_numpy(scale_tril[0]))
"""

_TARGETS = {
    "sklearn": (
        "import numpy as np\nfrom sklearn.linear_model import LogisticRegression\n"
        "from sklearn.pipeline import make_pipeline\n"
        "from sklearn.preprocessing import FunctionTransformer",
        _SKLEARN,
    ),
    "torch": ("import numpy as np\nimport torch", _TORCH),
}


def export_heads(run: Stored, target: str) -> str:
    if target not in _TARGETS:
        raise ValueError(f"a prior for few-shot heads exports to sklearn or torch; got {target!r}")
    (imports, body), (prior, columns) = _TARGETS[target], read_prior(run)
    return (_OPENING + body).format(
        features=len(columns.features),
        weights=len(columns.features) + 1,
        no_bound=NO_BOUND,
        imports=imports,
        path=str((run.folder / FACTOR).resolve()),
        digest=hashlib.sha256(prior.scale_tril.numpy().tobytes()).hexdigest(),
    )
