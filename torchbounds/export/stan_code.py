"""Stan's constants and log densities."""

import numpy as np

from torchbounds.export.parts import CannotExpress, Part, as_dense, per_weight
from torchbounds.export.source import Source, nested, wrapped

_SCALE_MIXTURE = """\
real scale_mixture_lpdf(vector theta, matrix weights, matrix scales) {
  matrix[rows(scales), cols(scales)] z = rep_matrix(theta, cols(scales)) ./ scales;
  matrix[rows(scales), cols(scales)] terms = log(weights ./ scales) - square(z) / 2;
  real total = -rows(theta) * log(2 * pi()) / 2;
  for (i in 1:rows(theta)) total += log_sum_exp(terms[i]);
  return total;
}"""

_TREE = """\
// Each task adds one Gaussian step a level, which it shares with all tasks in its node.
// QR gives each feature's Cholesky factor, even where a level's scale is tiny.
array[] matrix tree_factors(matrix scales, array[,] int nodes) {
  int K = size(nodes[1]);
  array[cols(scales)] matrix[K, K] factors;
  for (i in 1:cols(scales)) {
    matrix[rows(scales) * K, K] steps = rep_matrix(0, rows(scales) * K, K);
    for (level in 1:rows(scales)) for (k in 1:K)
      steps[(level - 1) * K + nodes[level, k] + 1, k] = scales[level, i];
    factors[i] = qr_thin_R(steps)';
  }
  return factors;
}
real tree_lpdf(matrix theta, matrix loc, array[] matrix factors) {
  real total = 0;
  for (i in 1:cols(theta))
    total += multi_normal_cholesky_lpdf(col(theta, i) | col(loc, i), factors[i]);
  return total;
}"""


def type_of(shape: tuple[int, ...]) -> str:
    return f"{('vector', 'matrix')[len(shape) - 1]}{list(shape)}" if shape else "real"


def declare(name: str, value: np.ndarray) -> str:
    if value.dtype.kind == "i":
        return wrapped(f"array{list(value.shape)} int {name} = {nested(value, '{', '}')};", "  ")
    column = "'" * (value.ndim == 1)
    return wrapped(f"{type_of(value.shape)} {name} = {nested(value)}{column};", "  ")


def log_density(part: Part, source: Source, variable: str) -> str:
    if part.family != "mixture":
        name, arguments = distribution(part, source)
        return f"{name}_lpdf({variable} | {arguments})"
    terms = ",\n  ".join(log_density(component, source, variable) for component in part.components)
    weights = source.constant("weights", part.values["weights"])
    return f"log_sum_exp(log({weights}) + [\n  {terms}\n]')"


def distribution(part: Part, source: Source) -> tuple[str, str]:
    """The name of a Stan distribution, and its arguments."""

    def value(name: str) -> str:
        return source.constant(name, part.values[name])

    def full(name: str) -> str:
        if part.values[name].ndim:
            return value(name)
        sizes = ", ".join(map(str, part.shape))
        return f"rep_{('vector', 'matrix')[len(part.shape) - 1]}({value(name)}, {sizes})"

    match part.family:
        case "gaussian":
            return "normal", f"{value('loc')}, {value('scale')}"
        case "laplace":
            return "double_exponential", f"{value('loc')}, {value('scale')}"
        case "student-t":
            matrix = f"diag_matrix(square({full('scale')}))"
            return "multi_student_t", f"{value('df')}, {full('loc')}, {matrix}"
        case "multivariate-gaussian":
            return "multi_normal_cholesky", f"{full('loc')}, {value('scale_tril')}"
        case "low-rank-gaussian":
            return distribution(as_dense(part), source)
        case "scale-mixture":
            source.define(_SCALE_MIXTURE)
            arguments = []
            for name in "weights", "scales":
                table = per_weight(part, name)
                given = source.constant(name, table)
                arguments.append(given if table.ndim > 1 else f"rep_matrix({given}', {part.size})")
            return "scale_mixture", ", ".join(arguments)
        case "hierarchical":
            source.define(_TREE)
            tasks, features = part.shape
            scales = value("scales")
            scales = (
                scales if part.values["scales"].ndim > 1 else f"rep_matrix({scales}, {features})"
            )
            built, factors = f"tree_factors({scales}, {value('nodes')})", source.fresh("factors")
            source.lines.append(f"array[{features}] matrix[{tasks}, {tasks}] {factors} = {built};")
            return "tree", f"{full('loc')}, {factors}"
        case "spike-and-slab":
            raise CannotExpress(
                "Stan has no point mass. Tune --prior scale-mixture or horseshoe, which are sparse "
                "and have bounds of their own, or export to pymc, pyro, numpyro or torch"
            )
    raise part.unknown()
