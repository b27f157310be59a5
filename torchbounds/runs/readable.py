"""Results that print as labelled lines in a terminal, and as a table in a notebook."""

import html
import sys


class Readable:
    def _lines(self) -> list[tuple[str, str]]:
        raise NotImplementedError

    def __str__(self) -> str:
        lines = self._lines()
        width = max(len(label) for label, _ in lines)
        whole = "\n".join(f"{label:{width}}  {text}" for label, text in lines)
        # Printing must not fail after the work is done, as it would in a legacy code page.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return whole.encode(encoding, "backslashreplace").decode(encoding)

    def _repr_html_(self) -> str:
        row = '<tr><th style="text-align: left">{}</th><td style="text-align: left">{}</td></tr>'
        rows = (row.format(*map(html.escape, line)) for line in self._lines())
        # The classes keep a notebook from reading users' dollar signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'
