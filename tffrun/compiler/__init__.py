"""Turns a TFF computation into a plan: TensorFlow graphs, and the flow between them.

Only this package knows TFF's language. `tracing` flattens a computation into a
`flow`, and `layering` layers that into one of `plans`.
"""
