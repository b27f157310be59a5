"""The sections of a run that tuned a prior for a whole network."""

from collections.abc import Iterator

from torchbounds.io.names import counted
from torchbounds.report import plots
from torchbounds.report.record import Section
from torchbounds.runs import worth
from torchbounds.runs.documents import NetworkResult

_MOST_ROWS = 400


def sections(result: NetworkResult) -> Iterator[Section]:
    tensors, weights = result.tensors, sum(x.weights for x in result.tensors.values())
    yield Section(
        "prior",
        "The prior",
        [
            f"A Gaussian on the move from the base of {counted(weights, 'weight')} in "
            f"{counted(len(tensors), 'tensor')}, from {counted(result.rows, 'checkpoint')}. Its "
            f"mean is {result.shrinkage:.2f} of their mean move. It has "
            f"{counted(result.rank, 'direction')} across all the layers, and a scale for each "
            "tensor's own moves.",
            f"In short, {result.verdict}.",
        ],
        footnote=f"Take care: {worth.NETWORK_CAUTION}.",
    )
    rows = [
        [name, f"{x.weights:,}", f"{x.scale:.3g}", f"{x.explained:.1%}"]
        for name, x in list(tensors.items())[:_MOST_ROWS]
    ]
    yield Section(
        "layers",
        "Each tensor",
        table=[["Tensor", "Weights", "Scale", "Explained"], *rows],
        figure=plots.tensors(
            [x.scale for x in tensors.values()], [x.explained for x in tensors.values()]
        ),
        caption="Each tensor's scale, and the share of a left-out checkpoint's move that the mean "
        "and the directions explain there, in the table's order.",
        footnote=f"result.json has the other {len(tensors) - len(rows):,}."
        * (len(tensors) > len(rows)),
    )
