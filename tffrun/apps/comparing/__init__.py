"""Sets finished runs side by side, from their folders alone and without TensorFlow.

`runs` reads them, `groups` finds those that differ only in their seed, and `figures`
averages each group for `table` and `plot`.
"""
