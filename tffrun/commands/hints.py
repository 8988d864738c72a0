"""Tells from a program's error that it was written for an older TFF or Keras.

It goes by the error's text, as AutoGraph raises a copy that keeps nothing else.
"""

import inspect
import re
import sys
import traceback
from typing import Any

from tffrun.commands import old_names

_TFF = "tensorflow_federated"
_KERAS_3 = (
    "A part of Keras 3 has met code for Keras 2. `import keras` is Keras 3. `tf.keras` "
    "is Keras 2, unless it was used before TFF was imported. Build a model from one."
)
_MISSING = [
    r"(?:module|type object) '(?P<owner>[\w.]+)' has no attribute '(?P<name>\w+)'",
    r"cannot import name '(?P<name>\w+)' from '(?P<owner>[\w.]+)'",
    r"No module named '(?P<owner>[\w.]+)\.(?P<name>\w+)'",
]
_OLD_OPTIMIZER = (
    r"(function|method|partial|SGD|Adam\w*|Ada(grad|delta|factor)|RMSprop|Nadam|Ftrl"
    r"|Lion)"
)

# What to write instead, with patterns for the text that `for_error` makes: the files
# of the traceback, its last source line, and then the type and message.
HABITS = {
    "Pass an optimizer such as tff.learning.optimizers.build_sgdm(0.1), not a Keras "
    "optimizer or a function that makes one.": [
        rf"{_TFF}/python/learning/(?s:.*)optimizer.*\n\s*AttributeError: "
        rf".*\b{_OLD_OPTIMIZER}'( object)? has no attribute 'initialize'",
        rf"Expected {_TFF}\.[\w.]+\.Optimizer, found [\w.]*\b{_OLD_OPTIMIZER}\.",
    ],
    "Have client_optimizer_fn return an optimizer such as "
    "tff.learning.optimizers.build_sgdm(rate), not a Keras one.": [
        "has no attribute 'build_model_delta_update_with_keras_optimizer'"
    ],
    "In a TFF type, write NumPy's dtype: np.float32 for tf.float32, np.str_ for "
    "tf.string. tff.types.tensorflow_to_type converts one.": [
        "Unexpected `dtype` found: <dtype: ",
        r"Unable to interpret an argument of type tensorflow\.[\w.]+\.DType as a type",
    ],
    "Convert TensorFlow's specs with tff.types.tensorflow_to_type, as in "
    "tff.SequenceType(tff.types.tensorflow_to_type(dataset.element_spec)).": [
        r"Unable to interpret an argument of type tensorflow\.[\w.]+Spec as a type"
    ],
    "Give tff.TensorType its shape as a list, even for one axis.": [
        r"computation_types\.py .*\bshape\b.*\nTypeError: 'int' object is not iterable"
    ],
    "Ask for a type's kind with isinstance, as in isinstance(t, tff.TensorType).": [
        r"'(Tensor|Struct|StructWithPython|Sequence|Function|Federated)Type' object "
        r"has no attribute '(is|check)_(tensor|struct\w*|sequence|function|federated)'"
    ],
    "Add values inside a tff.tensorflow.computation, and apply it to placed ones "
    "with tff.federated_map.": [
        rf"(?s)^(?=.*{_TFF}/).*unsupported operand type\(s\) for \+: 'Value' and "
    ],
    "The weights are state.global_model_weights, or what "
    "tff.learning.templates.LearningProcess.get_model_weights gives.": [
        "'LearningAlgorithmState' object has no attribute 'model'"
    ],
    "Pass loop_implementation=tff.learning.LoopImplementation.DATASET_ITERATOR for "
    "use_experimental_simulation_loop=True, and nothing for False.": [
        r"build_\w+\(\) got an unexpected .* 'use_experimental_simulation_loop'"
    ],
    "The builders in tff.learning.algorithms take model_aggregator and "
    "model_distributor.": [
        r"build_\w*fed_\w+\(\) got an unexpected .* '(aggregation_process"
        r"|broadcast_process|model_update_aggregation_factory)'"
    ],
    "Give tff.learning.models.from_keras_model input_spec=dataset.element_spec in "
    "place of a batch.": [r"from_keras_model\(\) got an unexpected .* 'dummy_batch'"],
    "tff.program.ReleaseManager.release takes a value and a key, and no type.": [
        r"ReleaseManager\.release\(\) (got an unexpected .* 'type_signature'"
        r"|got multiple values for argument 'key'|takes 3 .* but 4 were given)"
    ],
}


def for_error(error: BaseException) -> str | None:
    """A line that names today's spelling, or None for an error of another kind."""
    frames = traceback.extract_tb(error.__traceback__)
    # Unlike `str`, this survives an error whose `__str__` raises.
    message = "".join(traceback.format_exception_only(error))
    files = "".join(f"{frame.filename}\n" for frame in frames[:-1])
    last = f"{frames[-1].filename} {frames[-1].line}" if frames else ""
    text = f"{files}{last}\n{message}"

    if isinstance(error, AttributeError | ImportError) and (old := _old_name(text)):
        return f"tff.{old} is from an older TFF. Use {old_names.SUCCESSORS[old]}."
    if re.search(r"\bkeras\.src\.", message):
        return _KERAS_3
    if isinstance(error, AttributeError | NotImplementedError | TypeError):
        for advice, patterns in HABITS.items():
            if any(re.search(pattern, text) for pattern in patterns):
                return f"This looks written for an older TFF. {advice}"
    return None


def _old_name(text: str) -> str | None:
    """The longest known name that goes through the missing one."""
    missing = next(filter(None, (re.search(each, text) for each in _MISSING)), None)
    if not missing:
        return None
    owner, name = missing["owner"], missing["name"]
    # Where a whole package is gone, only the source line says what was wanted of it.
    members = set(re.findall(rf"\b{name}(?:\.| import )(\w+)", text))
    wanted = {(name,), *((name, member) for member in members)}
    matches = [old for old in old_names.SUCCESSORS if _break_in(old, owner) in wanted]
    return max(matches, key=len, default=None)


def _break_in(old: str, owner: str) -> tuple[str, ...] | None:
    """The parts of `old` that TFF lacks, if it is `owner` that lacks the first."""
    found: Any = sys.modules.get(_TFF)
    parts = old.split(".")
    while parts and hasattr(found, parts[0]):
        found = getattr(found, parts.pop(0))
    named = inspect.ismodule(found) or inspect.isclass(found)
    return tuple(parts) if named and found.__name__ == owner else None
