"""Counts what one call of a program does on a GPU, from the text of its final HLO."""

import collections
import re

HOST_SYNC = "host sync"
FORWARD, BACKWARD_INPUT, BACKWARD_FILTER = (
    "forward",
    "backward input",
    "backward filter",
)

# These only name memory, or mark the end of something that is counted at its start.
_FREE = re.compile("parameter|constant|tuple|get-tuple-element|bitcast|.*-done")
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?\S+ = .*? ([a-z][\w-]*)\((.*)$", re.M)
_CALLED = re.compile(r"(?:condition|body|to_apply|_computations?)=(\{[^}]*|\S+)")
_CUDNN = {
    "convForward": FORWARD,
    "convBiasActivationForward": FORWARD,
    "convBackwardInput": BACKWARD_INPUT,
    "convBackwardFilter": BACKWARD_FILTER,
}

Counts = collections.Counter[str]
"""Launches by their kind, and under `HOST_SYNC` the times that the GPU reports back."""


def count(text: str) -> Counts:
    """A loop of unknown length counts as one turn, and a branch as all its arms."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}
    return _count(next(name for is_entry, name, _ in found if is_entry), bodies)


def _count(name: str, bodies: dict[str, str]) -> Counts:
    counts = Counts()
    for opcode, rest in _INSTRUCTION.findall(bodies[name]):
        if opcode in ("while", "conditional", "call"):
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            counts[HOST_SYNC] += opcode != "call" and not turns
            # With a known count, XLA skips the condition.
            pattern = r"body=(\S+)" if turns else _CALLED
            for called in re.findall(r"[\w.-]+", " ".join(re.findall(pattern, rest))):
                for kind, number in _count(called, bodies).items():
                    counts[kind] += number * (int(turns[1]) if turns else 1)
        elif not _FREE.fullmatch(opcode):
            cudnn = re.search(r'custom_call_target="__cudnn\$(\w+)"', rest)
            counts[_CUDNN.get(cudnn[1], opcode) if cudnn else opcode] += 1
    return counts
