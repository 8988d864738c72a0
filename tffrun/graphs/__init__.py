"""TensorFlow graphs, and the rewrites that place them and speed them up.

Every graph here is a `GraphDef` in *closed form*: it takes `_Arg` nodes, gives
`_Retval` nodes, and lists whatever else must run on the node `nodes.EFFECTS`. A
variant at its boundary is a dataset. A rewrite is a pure function from one such
graph to another.
"""
