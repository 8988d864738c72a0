"""Takes row pipelines apart, so that they can be read without a `tf.data` iterator.

A *row pipeline* is `from_tensor_slices`, followed by nothing but `shuffle`, `repeat`,
`take`, one `batch`, and `map`s without effects. Which rows it gives, and in what order,
does not depend on what they hold.
"""
