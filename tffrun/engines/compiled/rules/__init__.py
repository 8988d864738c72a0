"""The rule for each opcode. Importing this registers them with `translation`."""

from tffrun.engines.compiled.rules import (  # noqa: F401
    control,
    convolutions,
    elementwise,
    indexing,
    layout,
    reductions,
)
