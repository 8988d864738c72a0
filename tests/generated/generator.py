"""Makes a valid program from a seed."""

import dataclasses
import random

from tests.generated.programs import NESTS, READS, Part, Program

_DEPTH = 3
_MOST_PARTS = 12
_MOST_PIPELINES = 60  # Each takes tf.data milliseconds to start.
_MANY = 24


def generate(seed: int) -> Program:
    dice = random.Random(seed)
    draws = dice.choice([(), ("seeded",), ("seeded",), ("seeded", "unseeded")])
    place = _Place(dice, draws)
    make = place.quick_program if dice.random() < 0.2 else place.program
    return next(p for p in iter(make, None) if _is_small(p) and _reads_its_data(p))


def _reads_its_data(program: Program) -> bool:
    """A pipeline that nobody reads checks little."""
    builds = program.stages or program.has("transform") or program.has("sequence_map")
    return not builds or any(map(program.has, READS))


def _is_small(program: Program) -> bool:
    whole = Part("", 0, program.passes, program.stages)
    return len(list(whole.walk())) <= _MOST_PARTS and (
        _pipelines(whole) * len(program.sizes) <= _MOST_PIPELINES
    )


def _pipelines(part: Part) -> int:
    """Estimates how many functions `tf.data` loads for one client."""
    inner = sum(map(_pipelines, (*part.steps, *part.stages)))
    if part.kind == "flat_map":
        return 4 + 12 * inner
    if part.kind in READS:
        return 1 + inner + 20 * sum(map(_pipelines, part.steps))
    return inner + (part.kind in ("map", "map_twice", "filter", "scan", "zip"))


@dataclasses.dataclass(frozen=True)
class _Place:
    """A place in a program, and what is allowed there.

    Attributes:
        has_data: Whether the client's datasets are in reach.
        is_traced: Whether it is in a `tf.function`, as `for` needs.
        has_variables: Only one `tf.function` around all their uses orders them.
    """

    dice: random.Random
    draws: tuple[str, ...]
    depth: int = _DEPTH
    has_data: bool = False
    is_traced: bool = False
    has_variables: bool = False

    def program(self) -> Program:
        earlier = (self.pass_() for _ in range(self.dice.choice([0, 0, 1, 2])))
        sizes = self.sizes(self.dice.randint(1, 3))
        return Program(sizes, self.stages(), (*earlier, self.work()))

    def quick_program(self) -> Program:
        """Many clients, which read their ready batches once."""
        inner = self._inside(depth=1, is_traced=True, has_variables=True)
        read = Part("reduce", 0, inner.steps())
        work = Part("traced_work", 0, (*inner.steps(0), read))
        return Program(self.sizes(_MANY), self.stages(), (work, Part("aggregate")))

    def sizes(self, count: int) -> tuple[int, ...]:
        return tuple(self.dice.choice([0, 1, 3, 4, 5, 7]) for _ in range(count))

    def work(self) -> Part:
        is_traced = self.dice.random() < 0.65
        place = dataclasses.replace(
            self, has_data=True, is_traced=is_traced, has_variables=is_traced
        )
        kind = "traced_work" if is_traced else "work"
        return Part(kind, self._number(), place.steps())

    def pass_(self) -> Part:
        kind = self._choose(
            work=3, aggregate=3, transform=3, sequence_map=1, sequence_reduce=1
        )
        match kind:
            case "work":
                return self.work()
            case "transform":
                return Part(kind, self._number(), stages=self.stages(1))
            case "aggregate":
                return Part(kind)
        return Part(kind, self._number(), self._inside().steps())

    def steps(self, least: int = 1) -> tuple[Part, ...]:
        return tuple(self._step() for _ in range(self.dice.randint(least, 2)))

    def stages(self, least: int = 0) -> tuple[Part, ...]:
        most = max(least, min(3, self.depth + 1))
        return tuple(self._stage() for _ in range(self.dice.randint(least, most)))

    def _step(self) -> Part:
        nests = self.depth > 0
        reads = nests and self.has_data
        kind = self._choose(
            **dict.fromkeys(["arithmetic", "text"], 1),
            **dict.fromkeys(["variable", "train", "look_up"], self.has_variables),
            **{f"{name}_draw": 4 for name in self.draws},
            **{f"{name}_dropout": self.has_variables / 2 for name in self.draws},
            **dict.fromkeys(["loop", "branch", "call"], 2 * nests),
            switch=nests,
            reduce=(2 + 2 * self.depth) * reads,
            for_loop=(1 + self.depth) * (reads and self.is_traced),
            iterate=self.depth * (reads and self.is_traced),
            read_twice=self.depth * reads,
        )
        if kind in READS:
            stages = self._inside().stages() if self.dice.random() < 0.6 else ()
            return Part(kind, self._number(), self._inside().steps(0), stages)
        if kind in NESTS:
            inner = self._inside(is_traced=self.is_traced or kind == "call")
            return Part(kind, self._number(), inner.steps())
        return Part(kind, self._number())

    def _stage(self) -> Part:
        nests = self.depth > 0
        kind = self._choose(
            **dict.fromkeys(["take", "repeat", "cache", "filter", "scan"], 1),
            **{f"{name}_shuffle": 2 for name in self.draws},
            **dict.fromkeys(["flat_map", "zip", "map_twice"], nests),
            batch=2,
            map=3,
        )
        inner = _Place(self.dice, self.draws, min(1, self.depth - 1))
        if kind in ("map", "map_twice", "filter", "scan"):
            return Part(kind, self._number(), inner.steps(0))
        if kind in ("flat_map", "zip"):
            return Part(kind, self._number(), stages=inner.stages())
        return Part(kind, self._number())

    def _inside(self, **changes: int) -> "_Place":
        return dataclasses.replace(self, **{"depth": self.depth - 1, **changes})

    def _choose(self, **weights: float) -> str:
        return self.dice.choices(list(weights), list(weights.values()))[0]

    def _number(self) -> int:
        return self.dice.randrange(60)
