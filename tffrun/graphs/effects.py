"""Says what a graph does besides computing its results from its arguments.

Whatever repeats a graph's work, does it early or keeps its result asks here first. An
op that TensorFlow marks as stateful, or that makes a dataset, must be listed below. If
it is not, its effect is `UNKNOWN`, which rules every such change out.

The order of the ops within one call is another question, which TensorFlow answers: a
rewrite keeps every stateful op, and every wait between them.
"""

import dataclasses
import enum
import functools
import re
from collections.abc import Iterable, Mapping

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tffrun import errors
from tffrun.graphs.ir import nodes
from tffrun.graphs.ir.library import Library


class Effect(enum.Flag):
    """A call's own variables, tables and assertions are no effects."""

    NONE = 0
    SEEDED = enum.auto()  # Draws the same numbers each time that it is loaded.
    UNSEEDED = enum.auto()
    CLOCK = enum.auto()
    FILES = enum.auto()
    PRINTS = enum.auto()
    PYTHON = enum.auto()
    NAMED = enum.auto()  # Makes a resource that lives for as long as it is loaded.
    READS = enum.auto()  # Reads a dataset, and so has the effects of any it is given.
    UNKNOWN = enum.auto()


DRAWS = Effect.SEEDED | Effect.UNSEEDED
OUTSIDE = Effect.CLOCK | Effect.FILES | Effect.PRINTS | Effect.PYTHON | Effect.UNKNOWN
"""What others can see or change, so that it matters when and how often it runs."""
VARYING = OUTSIDE | Effect.UNSEEDED
"""What can make two runs from a fresh load differ."""
REMEMBERED = Effect.SEEDED | Effect.NAMED | Effect.UNKNOWN
"""What can make a second call of a loaded graph differ from the first."""

# The first pattern that matches the whole of an op's name counts.
_OPS = {
    Effect.PYTHON: "PyFunc|PyFuncStateless|EagerPyFunc",
    Effect.CLOCK: "Timestamp|SleepDataset",
    Effect.PRINTS: r"Print(V2)?|Debug(Identity|NanCount|NumericSummary)(V\d)?",
    Effect.UNSEEDED: "NonDeterministicInts",
    Effect.FILES: r"""
        (Read|Write)File | MatchingFiles(Dataset)? | ImmutableConst
        | (Save|Restore)(V2|Slices?)? | MergeV2Checkpoints | GenerateVocabRemapping
        | LoadAndRemapMatrix | InitializeTableFromTextFile(V2)?
        | (CSV|FixedLengthRecord|Load|Snapshot|Sql|TextLine|TFRecord)Dataset(V2)?
    """,
    Effect.FILES | Effect.READS: "DatasetToTFRecord|SaveDataset(V2)?",
    Effect.READS: r"""
        ReduceDataset | DatasetToSingleElement | InitializeTableFromDataset
        | MakeIterator | IteratorGetNext(AsOptional|Sync)?
    """,
    Effect.NAMED: r"""
        Variable(V2)? | (Mutable(Dense)?)?HashTable(OfTensors)?(V2)? | Iterator(V2)?
        | MutexV2
    """,
    Effect.NONE: r"""
        _Arg | _Retval | While | If | Case | StatefulPartitionedCall | Assert
        | CheckNumerics(V2)? | DeepCopy | Empty | GuaranteeConst
        | StatelessRandomGetAlg | XlaCallModule
        | VarHandleOp | (Read|Assign(Add|Sub)?)VariableOp | VariableShape
        | VarIsInitializedOp | DestroyResourceOp | DisableCopyOnRead
        | Resource(Gather|Scatter|(Sparse)?Apply|StridedSliceAssign|CountUpTo)\w*
        | Rng(ReadAnd)?Skip | Stateful\w*(Normal|Uniform|Binomial)\w*
        | Anonymous\w*HashTable\w* | LookupTable\w+ | InitializeTable(V2)?
        | MutexLock | ConsumeMutexLock | TensorArray\w* | Stack\w*
        | (Anonymous|Delete)(Iterator|MemoryCache|(Random)?SeedGenerator)(V\d)?
        | Dummy(MemoryCache|SeedGenerator) | DatasetCardinality
        | (
            AssertCardinality | (Padded|Parallel|DenseToSparse)?Batch | Cache
            | Concatenate | DirectedInterleave | (Parallel)?Filter | FlatMap
            | Generator | GroupBy(Reducer|Window) | IgnoreErrors | List
            | (Parallel)?Interleave
            | (Parallel)?Map | MapAndBatch | Options | ParseExample | Prefetch | Random
            | Range | Rebatch | Repeat | Sampling | Scan | Shard | Shuffle(AndRepeat)?
            | Skip | SlidingWindow | Take(While)? | Tensor | (Sparse)?TensorSlice
            | Unbatch | Unique | Window | Zip
        ) Dataset(V\d)?
    """,
}
# These hold a generator, which the attributes `seed` and `seed2` start.
_SAMPLERS = re.compile(
    r"""
    Random(Uniform(Int)?|StandardNormal|Gamma|Poisson(V2)?|Shuffle|Crop) | Multinomial
    | (Parameterized)?TruncatedNormal | SampleDistortedBoundingBox(V2)?
    | (All|FixedUnigram|(Log)?Uniform)CandidateSampler | Fractional(Avg|Max)Pool
    """,
    re.VERBOSE,
)
_VARIABLES = re.compile(r"VarHandleOp|Variable(V2)?|\w*Mutable\w*Table\w*")

CONSTANT = "_tffrun_constant"
"""Marks a table that every call fills with the same, and that nothing can change."""


@dataclasses.dataclass(frozen=True)
class Effects:
    """The effects of a graph, with those of every function that it names.

    Attributes:
        when_called: What a call does.
        when_read: What the functions that `tf.data` runs for it do, and the other
            parts of the datasets that it makes.
    """

    when_called: Effect = Effect.NONE
    when_read: Effect = Effect.NONE

    @functools.cached_property
    def all(self) -> Effect:
        return self.when_called | self.when_read

    def can_run_again(self, *, on_steady_data: bool = False) -> bool:
        """Whether a second call on the same values gives the same, and goes unseen.

        Args:
            on_steady_data: Whether its datasets give the same elements each time.
        """
        if Effect.READS not in self.when_called:
            return not self.when_called & VARYING
        return on_steady_data and not self.all & VARYING

    def __or__(self, other: "Effects") -> "Effects":
        return Effects(
            self.when_called | other.when_called, self.when_read | other.when_read
        )


def of(graph: GraphDef) -> Effects:
    return Analysis(Library(graph.library.function)).of_scope(graph.node)


class Analysis:
    """Answers for the parts of a graph, and looks at each function once."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._functions: dict[str, Effects] = {}

    def of_scope(self, scope: Iterable[NodeDef]) -> Effects:
        by_name = {node.name: node for node in scope}
        found = Effects()
        for node in by_name.values():
            if not _is_plain(node.op):
                found |= self.of_node(node, by_name)
        return found

    def of_function(self, name: str) -> Effects:
        if name not in self._functions:
            self._functions[name] = self.of_scope(self._library[name].node_def)
        return self._functions[name]

    def of_node(self, node: NodeDef, by_name: Mapping[str, NodeDef]) -> Effects:
        found = Effects(of_op(node, by_name))
        for callee in nodes.functions_of(node):
            found |= self.of_function(callee.name)
        if nodes.makes_dataset(node):
            return Effects(when_read=found.all)
        if node.op == "ReduceDataset":  # It loads its function afresh each time.
            afresh = found.when_called & (Effect.SEEDED | Effect.NAMED)
            return Effects(found.when_called & ~afresh, found.when_read | afresh)
        return found


def of_op(node: NodeDef, by_name: Mapping[str, NodeDef]) -> Effect:
    """Returns the effect of a node itself. `by_name` has the nodes of its scope."""
    if is_sampler(node.op):
        seeds = (nodes.attribute(node, name).i for name in ("seed", "seed2"))
        return Effect.SEEDED if any(seeds) else Effect.UNSEEDED
    effect = Effect.NONE if CONSTANT in node.attr else _listed(node.op)
    if seeds_at := seed_inputs(node.op):
        # A seed that is computed counts as given: Python's API never computes zeros.
        given = (nodes.scalar(node.input[at], by_name) != 0 for at in seeds_at)
        effect |= Effect.NONE if any(given) else Effect.UNSEEDED
    if (
        node.op.startswith("CacheDataset")
        and nodes.scalar(node.input[1], by_name) != b""
    ):
        effect |= Effect.FILES
    return effect


@functools.cache
def is_sampler(op: str) -> bool:
    """Whether the op's kernel holds a generator."""
    return bool(_SAMPLERS.fullmatch(op))


@functools.cache
def seed_inputs(op: str) -> tuple[int, ...]:
    """Returns where a dataset op takes its two seeds. Two zeros mean unseeded."""
    names = [argument.name for argument in nodes.op_def(op).input_arg]
    return (names.index("seed"), names.index("seed2")) if "seed2" in names else ()


def draws_at_all(graph: GraphDef) -> bool:
    """Seeded shuffles count, which are no effect, but differ from epoch to epoch."""
    return any(is_sampler(n.op) or seed_inputs(n.op) for n in nodes.everywhere(graph))


def has_variables(graph: GraphDef) -> bool:
    """Whether one part of a call can change what another reads, as a map could."""
    return any(_VARIABLES.fullmatch(node.op) for node in nodes.everywhere(graph))


def refuse_callbacks(graph: GraphDef) -> None:
    """Raises if `graph` calls back into the Python process that traced it."""
    for node in nodes.everywhere(graph):
        if Effect.PYTHON in _listed(node.op):
            raise errors.Error(
                f"The graph calls Python through the op {node.op} (node "
                f"{node.name!r}), which comes from tf.py_function, tf.numpy_function "
                "or Dataset.from_generator. Python code cannot travel in a graph. "
                "Write that step in TensorFlow ops, or run it first and pass its "
                "results to Dataset.from_tensor_slices."
            )


@functools.cache
def _listed(op: str) -> Effect:
    for effect, pattern in _OPS.items():
        if re.fullmatch(pattern, op, re.VERBOSE):
            return effect
    definition = nodes.op_def(op)
    makes_dataset = "Dataset" in op and any(
        output.type == tf.variant for output in definition.output_arg
    )
    named = any(attribute.name == "shared_name" for attribute in definition.attr)
    unknown = definition.is_stateful or makes_dataset or named
    return Effect.UNKNOWN if unknown else Effect.NONE


@functools.cache
def _is_plain(op: str) -> bool:
    """Whether no node with this op can have an effect. Most are so."""
    special = is_sampler(op) or "Dataset" in op or seed_inputs(op)
    return not (special or _listed(op) or nodes.function_attributes(op))
