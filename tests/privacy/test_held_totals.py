"""What a site's own rules let a driver do with masks, whatever it sends."""

import itertools

import numpy as np
import pytest
from scipy import stats

from tffrun.privacy import masks
from tffrun.privacy.fixed_point import Layout
from tffrun.transport import certificates
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.credentials import Credentials
from tffrun_worker.guard.held_totals import Forgotten, HeldTotals
from tffrun_worker.guard.rules import Forbidden

PAIRS = {name: certificates.new_member(name) for name in [*"abc", "driver", "stranger"]}
ROSTER = b"".join(PAIRS[name].certificate for name in [*"abc", "driver"])
TOTALS = {name: np.full(5000, 10**at, np.float32) for at, name in enumerate(PAIRS)}
LAYOUT = Layout.of([TOTALS["a"]])


class Sites(dict):
    def __init__(self, min_sites=1, *, has_roster=True):
        for name, pair in PAIRS.items():
            own = Credentials(None, pair, ROSTER, {"driver"})
            self[name] = HeldTotals(own if has_roster else Credentials(), min_sites)

    def offers(self, names, round_=b"1", task=b"train", inputs=b""):
        return [
            self[name].offer(
                [TOTALS[name]], pb.Masking(site=name, round=round_), task, task, inputs
            )
            for name in names
        ]

    def shares(self, offers):
        return [self[each.site].share(pb.Sum(offers=offers)) for each in offers]

    def unsealed(self, offers, shares, without=None):
        told = {
            place: self[each.site].seal_parts(pb.Sum(offers=offers))
            for place, each in enumerate(offers)
            if each.site != without
        }
        return set(LAYOUT.decode(masks.unseal(sum(shares), told))[0][0].tolist())

    def add_up(self, names, **options):
        offers = self.offers(names, **options)
        return self.unsealed(offers, self.shares(offers))


def is_uniform(words):
    return stats.chisquare(np.bincount(words.view(np.uint8), minlength=256))[1] > 1e-9


@pytest.mark.parametrize("has_roster", [True, False])
@pytest.mark.parametrize("without", [None, *"abc"])
def test_the_sum_needs_every_share_and_all_seals_but_one(has_roster, without):
    sites = Sites(has_roster=has_roster)
    offers = sites.offers("abc")
    shares = sites.shares(offers)

    for count in 1, 2, 3:
        assert all(is_uniform(sum(c)) for c in itertools.combinations(shares, count))
    assert sites.unsealed(offers, shares, without) == {111}


def test_a_share_stays_hidden_once_its_seal_is_off():
    sites = Sites()
    offers = sites.offers("ab")
    told = {0: sites["a"].seal_parts(pb.Sum(offers=offers))}

    assert all(is_uniform(masks.unseal(each, told)) for each in sites.shares(offers))


def test_masks_are_new_for_each_try_and_for_other_steps():
    sites = Sites()
    first = sites.shares(sites.offers("ab"))[0]
    second = sites.shares(offers := sites.offers("ab"))[0]

    assert is_uniform(first - second)
    assert is_uniform(second - sites["a"].share(pb.Sum(offers=offers, steps=[-39])))
    assert (second == sites.shares(offers)[0]).all()
    with pytest.raises(Forbidden, match="third size of step"):
        sites["a"].share(pb.Sum(offers=offers, steps=[-38]))


def test_a_share_that_comes_late_is_of_no_use():
    sites = Sites()
    offers = sites.offers("abc")
    sites.shares(offers)

    assert sites.add_up("ab") == {11}
    for name in "ab":
        with pytest.raises(Forgotten):
            sites[name].seal_parts(pb.Sum(offers=offers))


def test_a_round_that_was_unsealed_is_only_summed_again_over_the_same_sites():
    sites = Sites()
    assert sites.add_up("abc") == sites.add_up("abc") == {111}

    with pytest.raises(Forbidden, match="same round over other sites"):
        sites.add_up("ab")
    assert sites.add_up("ab", round_=b"2") == {11}


def test_with_min_sites_the_same_work_is_the_same_round_by_any_name():
    sites = Sites(min_sites=2)
    sites.add_up("abc")

    with pytest.raises(Forbidden, match="same round over other sites"):
        sites.add_up("ab", round_=b"2")


def test_a_key_serves_one_list_of_sites():
    sites = Sites()
    sites.shares(offers := sites.offers("abc"))

    with pytest.raises(Forbidden, match="two lists"):
        sites.shares(offers[:2])


def swapped_key(sites):
    offers = sites.offers("abc")
    offers[2].key = masks.SiteKey().public
    return offers


def renamed_stranger(sites):
    offers = sites.offers(["a", "b", "stranger"])
    offers[2].site = "c"
    return offers


@pytest.mark.parametrize(
    "offers, reason",
    [
        (swapped_key, "c has not signed"),
        (renamed_stranger, "c has not signed"),
        (lambda s: s.offers(["a", "b", "stranger"]), "stranger is no site of its"),
        (lambda s: s.offers(["a", "b", "driver"]), "driver is no site of its"),
        (lambda s: s.offers("ab"), "over 3 or more sites"),
        (lambda s: s.offers("abb"), "has one twice"),
        (lambda s: s.offers("ab") + s.offers("c", task=b"0"), "something else"),
        (lambda s: s.offers("ab") + s.offers("c", round_=b"0"), "something else"),
        (lambda s: s.offers("ab") + s.offers("c", inputs=b"0"), "something else"),
    ],
)
def test_a_site_with_a_roster_refuses(offers, reason):
    sites = Sites(min_sites=3)
    request = pb.Sum(offers=offers(sites))

    for ask in sites["a"].share, sites["a"].seal_parts:
        with pytest.raises(Forbidden, match=reason):
            ask(request)
