"""TFF works with Keras 2 alone. This says what to do when it meets Keras 3."""

import os

from tffrun import errors

ADVICE = (
    "Build it with tf.keras, which is Keras 2 here: in place of `import keras`, write "
    "`from tensorflow import keras`."
)


def check(part: object, kind: str = "model") -> None:
    """Raises if a model, a loss or a metric is one of Keras 3."""
    if hasattr(part, "_obj_type"):
        check_tensorflow()
        raise errors.Error(f"This is a Keras 3 {kind}, and TFF needs Keras 2. {ADVICE}")


def check_tensorflow() -> None:
    """Raises if `tf.keras` is Keras 3."""
    import tensorflow as tf

    if hasattr(tf.keras.Model, "stateless_call"):
        remedy = (
            "Restart Python, or the notebook's kernel, now that tffrun is installed."
        )
        if os.environ.get("TF_USE_LEGACY_KERAS", "1") not in ("1", "true", "True"):
            remedy = "Set TF_USE_LEGACY_KERAS=1, or leave it unset."
        raise errors.Error(f"tf.keras is Keras 3, and TFF needs Keras 2. {remedy}")
