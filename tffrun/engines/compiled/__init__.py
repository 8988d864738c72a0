"""The engine that compiles a client's work, and runs many clients in a call.

    graph -> stages -> HLO (by TensorFlow) -> JAX function -> mapped over a group

`engine` decides whether to compile a pass, `prepared` meets the engine contract, and
`group` takes clients through the stages. `group` and all that it imports need only JAX
and NumPy, so a recording of a pass can run where TensorFlow is missing.
"""
