from tffrun.apps.training.profile import Profile
from tffrun.driver.timing import Timing


def test_the_remedy_is_for_the_longest_part_with_the_workers_time_shared_out():
    profile = Profile()
    profile.add("evaluating", 4)
    profile.add("rounds", 6)
    profile.add_round(Timing(computing=6, worker_computing=30, worker_compiling=30))
    assert "evaluating 4.00 s 40%" in " ".join(str(profile).split())
    assert "Raise --eval_every" in str(profile)

    profile.add_round(Timing(worker_computing=60, why="it has the op Unique"))
    assert "Add workers" in str(profile)
    assert "not compiled: it has the op Unique" in str(profile)
