"""The run folder: what a job stores, and what TensorBoard reads.

`runs.documents` is imported on first use, so that a call without a run never loads pydantic.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchbounds.runs import documents as documents
else:

    def __getattr__(name: str) -> ModuleType:
        if name != "documents":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.documents")
