"""Counts the clients of an unweighted mean with one number.

TFF's own expansion broadcasts, and sums, a whole model of ones for that. The result
is the same to the bit.
"""

from typing import Any

import numpy as np
import tensorflow_federated as tff

from tffrun.compiler import structs


def count_with_a_scalar(block: Any) -> Any:
    return tff.framework.transform_postorder(block, _replace)[0]


def _replace(block: Any) -> tuple[Any, bool]:
    if not isinstance(block, tff.framework.Intrinsic) or block.uri != "federated_mean":
        return block, False
    parameter = block.type_signature.parameter
    dtypes = {leaf.dtype.type for leaf, _ in structs.leaf_types(parameter)}
    if dtypes not in ({np.float32}, {np.float64}):
        return block, False
    one = dtypes.pop()(1)
    mean = tff.federated_computation(
        lambda value: tff.federated_mean(value, tff.federated_value(one, tff.CLIENTS)),
        parameter,
    )
    return mean.to_building_block(), True
