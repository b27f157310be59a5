"""Results that print as labelled lines in a terminal, and as a table in a notebook."""

import html

from torchbounds.io.names import visible


class Readable:
    def _lines(self) -> list[tuple[str, str]]:
        raise NotImplementedError

    def __str__(self) -> str:
        lines = [(visible(label), visible(text)) for label, text in self._lines()]
        width = max(len(label) for label, _ in lines)
        return "\n".join(f"{label:{width}}  {text}" for label, text in lines)

    def _repr_html_(self) -> str:
        row = '<tr><th style="text-align: left">{}</th><td style="text-align: left">{}</td></tr>'
        rows = (row.format(*map(html.escape, line)) for line in self._lines())
        # The classes keep a notebook from reading users' dollar signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'
