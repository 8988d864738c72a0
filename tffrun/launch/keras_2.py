"""Makes `tf.keras` Keras 2 in this process, as programs for TFF expect.

Importing tffrun or TFF does this. The build copies this file into TFF, so it imports
nothing of tffrun's.
"""

import os
import sys

_VARIABLE = "TF_USE_LEGACY_KERAS"


def choose() -> None:
    """Leaves `tf.keras` alone if the program has used it, or has set the variable."""
    if _VARIABLE in os.environ:
        return
    os.environ[_VARIABLE] = "1"
    os.unsetenv(_VARIABLE)  # `os.environ` keeps it, and child processes do not get it.
    tf = sys.modules.get("tensorflow")
    if tf and tf.keras.Model.__module__.startswith("tf_keras."):
        # `import tensorflow.keras` follows this path, which was set for Keras 3.
        tf.__path__.insert(0, os.path.dirname(tf.keras.__path__[0]))
