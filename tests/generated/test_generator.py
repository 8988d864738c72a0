"""The generator reaches every kind of part, and the shrinker finds what matters."""

from tests.generated.generator import generate
from tests.generated.programs import NESTS, READS, Part, Program
from tests.generated.shrinking import shrink


def test_a_seed_gives_one_program_whose_text_can_be_pasted():
    assert eval(repr(generate(7))) == generate(7) != generate(8)


def test_both_kinds_of_draw_appear_in_every_kind_of_place():
    found = {
        (holder.kind, step.kind)
        for program in map(generate, range(1000))
        for holder in Part("", 0, program.passes, program.stages).walk()
        for step in holder.steps
    }
    places = *READS, *NESTS, "work", "traced_work", "map", "filter", "scan"

    assert found >= {
        (place, draw) for place in places for draw in ("seeded_draw", "unseeded_draw")
    }


def test_shrinking_leaves_only_what_the_failure_needs():
    loop = Part("loop", 0, (Part("text"), Part("branch", 0, (Part("variable"),))))
    passes = Part("aggregate"), Part("traced_work", 0, (Part("arithmetic"), loop))
    program = Program((1, 7, 3), (Part("cache"),), passes)

    smallest = shrink(program, lambda each: each.has("variable") and 7 in each.sizes)

    assert smallest == Program((7,), (), (Part("traced_work", 0, (Part("variable"),)),))
