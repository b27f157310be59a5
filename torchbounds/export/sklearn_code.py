"""scikit-learn: an estimator whose penalty is the prior's negative log density."""

from typing import Any

import numpy as np

from torchbounds.export.dialects import SKLEARN
from torchbounds.export.parts import CannotExpress, Part, as_dense
from torchbounds.export.regression import Noise
from torchbounds.export.source import Source

_WARNING = """\
# scikit-learn finds only the posterior's mode (MAP). That fit does not inherit the guarantee,
# which is for the Bayesian learner. It adds no intercept: include a column of ones in X."""

_LASSO = '''\
class LaplaceRegression(Lasso):
    """Lasso averages its loss over the rows, so alpha is divided by their number."""

    def fit(self, X, y):
        total, self.alpha = self.alpha, self.alpha / len(y)
        try:
            return super().fit(X, y)
        finally:
            self.alpha = total'''


def for_sklearn(
    part: Part, row: tuple[int, ...], assumptions: dict[str, Any], fitted: Noise | None
) -> str:
    likelihood, noise = assumptions["likelihood"], np.asarray(assumptions.get("noise", 1.0))
    noise = np.asarray(fitted.median) if fitted else noise
    part = as_dense(part) if part.family == "low-rank-gaussian" else part
    if part.family not in ("gaussian", "laplace", "multivariate-gaussian"):
        raise CannotExpress(
            "its penalties are L2 and L1, which are the Gaussian and Laplace priors"
        )
    if part.values["loc"].any():
        raise CannotExpress("its penalties are centred on 0, and this prior has a mean")
    if (
        likelihood not in ("linear", "logistic", "softmax")
        or noise.size > 1
        or (fitted and fitted.spread)
    ):
        raise CannotExpress("its estimators here are linear with one noise, logistic and softmax")
    source, sparse = Source(SKLEARN), part.family == "laplace"
    scale, rescaling = _scale(part, row, source)
    if likelihood == "linear":
        kind = "Lasso" if sparse else "Ridge"
        alpha = (
            f"{source.constant('noise', noise.reshape(()))}**2 / {scale}{'' if sparse else '**2'}"
        )
        estimator = f"{'LaplaceRegression' if sparse else kind}(alpha={alpha}, fit_intercept=False)"
        if sparse:
            source.define(_LASSO)
    else:
        kind, strength = "LogisticRegression", f"{scale}**2"
        if sparse:
            source.lines.append("# Before scikit-learn 1.8, write penalty='l1' for l1_ratio=1.")
            strength = f'{scale}, l1_ratio=1, solver="saga"'
        elif row[:-1] == (2,):
            source.lines.append("# With two classes it fits their difference: twice the variance.")
            strength = f"2 * {strength}"
        estimator = f"{kind}(C={strength}, fit_intercept=False, max_iter=10_000)"
    imports = f"from sklearn.linear_model import {kind}"
    if rescaling:
        imports = (
            f"import numpy as np\n{imports}\nfrom sklearn.pipeline import make_pipeline\n"
            "from sklearn.preprocessing import FunctionTransformer"
        )
        estimator = (
            f"make_pipeline(\n    FunctionTransformer(lambda X: {rescaling}),\n    {estimator},\n)"
        )
    return f"{_WARNING}\n" + source.python(imports, f"prior = {estimator}")


def _scale(part: Part, row: tuple[int, ...], source: Source) -> tuple[str, str | None]:
    """The one scale that the estimator takes, and what must be done to X so that one is enough."""
    if part.family == "multivariate-gaussian" and len(row) == 1:
        source.constant("scale_tril", part.values["scale_tril"])
        source.lines.append("# The weights are prior[-1].coef_ @ scale_tril.T.")
        return "1.0", "np.asarray(X) @ scale_tril"
    if "scale" in part.values and not part.values["scale"].ndim:
        return source.constant("scale", part.values["scale"]), None
    by_class = part.values["scale"].reshape(-1, row[-1]) if "scale" in part.values else None
    if by_class is None or (by_class != by_class[0]).any():
        raise CannotExpress("it gives every class the same, separate penalty")
    source.constant("scale", by_class[0])
    source.lines.append("# The weights are prior[-1].coef_ * scale.")
    return "1.0", "np.asarray(X) * scale"
