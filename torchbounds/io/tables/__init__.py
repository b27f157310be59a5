"""Tables as people save them: delimited text, xlsx and Parquet."""

from torchbounds.io.tables.table import Table, read_table

__all__ = ["Table", "read_table"]
