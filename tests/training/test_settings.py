import numpy as np
import pytest
from absl import flags

import tffrun
from tffrun.apps.training.settings import Settings
from tffrun.commands import train_flags


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rounds": 0}, "--rounds must be a whole number .*, 1 or more, not 0"),
        ({"rounds": 2.5}, "--rounds must be a whole number"),
        ({"client_lr": float("nan")}, "--client_lr must be a number above 0"),
        ({"partition": "dirichlet:0"}, "--partition must be"),
        ({"ignore_columns": 7}, "--ignore_columns must be a list"),
        ({"proximal_strength": 0.1}, "needs --algorithm=fedprox"),
        ({"algorithm": "fedsgd", "epochs": 2}, "--epochs does not apply"),
        ({"dp_clip": 1}, "needs --dp_noise_multiplier"),
        ({"dp_noise_multiplier": 1, "compression": True}, "cannot be combined"),
        ({"data": "workers", "partition": "iid"}, "cannot be partitioned"),
        ({"batch_size": 10**19}, "--batch_size must be .*up to 99,999,999"),
        ({"client_lr": 1e300}, "--client_lr must be .* to 1e30"),
        ({"dp_noise_multiplier": 1e-300}, "--dp_noise_multiplier must be .* 1e-30"),
        ({"metrics": ["roc"]}, "--metrics must be a list of some of .*auc"),
        ({"client_lr_schedule": "step:0"}, "--client_lr_schedule must be"),
        ({"client_lr_schedule": "cosine:9"}, "reaches 0 before --rounds=50"),
        ({"algorithm": "pooled", "data": "workers"}, "cannot be pooled"),
        ({"round": 3}, "no setting 'round'. Is it 'rounds'"),
        ({"data": "mnsit"}, "no file or folder mnsit, and it is none of digits, mnist"),
        ({"data": "absent.module:f"}, "no module 'absent.module'"),
        ({"data": "json:absent"}, "has no function 'absent'"),
        ({"data": dict}, "returned a dict"),
    ],
)
def test_a_bad_setting_is_refused_before_any_cluster_is_used(settings, message):
    with pytest.raises(tffrun.Error, match=message):
        tffrun.train(object(), **settings)


def test_flags_and_keywords_give_the_same_settings():
    values = flags.FlagValues()
    train_flags.define(values)
    values(["train", "--rounds=3", "--ignore_columns=a,b", "--compression"])
    assert train_flags.settings(values) == Settings(
        rounds=np.int64(3), ignore_columns=("a", "b"), compression=True
    )
