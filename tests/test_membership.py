"""Which workers count as ready, lost or stalled."""

import pytest

import raytrainer as rt
from raytrainer._cluster.actor import Whereabouts
from raytrainer._cluster.member import Member, MemberLostError
from raytrainer._cluster.roster import Roster, WatchedTime
from raytrainer._cluster.stall import StallWatch
from raytrainer._driver.worker import Heartbeat


def stalled(seconds, *waits, frozen=()):
    clock = WatchedTime()
    members = [Member(None, last_beat=Heartbeat(7, what)) for what in waits]
    watch = StallWatch(clock, rt.Cluster(hang_timeout=10, wait_timeout=900))
    watch.is_deadlock(members, members)
    clock.now += seconds
    for rank, member in enumerate(members):
        member.asked_at = 1 if rank in frozen else clock.now
    return watch.is_deadlock(members, members)


def test_only_workers_that_all_wait_for_each_other_are_regrouped(caplog):
    assert [stalled(49, "peers", "peers"), stalled(51, "peers", "peers"), stalled(51, "peers", None)] == [
        False,
        True,
        False,
    ]
    assert not stalled(800, "peers", "data")
    assert "waited 800 s for a block of data" in caplog.text
    with pytest.raises(rt.ClusterError, match="needs a free CPU"):
        stalled(901, "peers", "data")


@pytest.mark.parametrize("last_wait", ["data", "peers", None])
def test_the_last_heartbeat_of_a_frozen_worker_is_no_evidence_of_a_stall(caplog, last_wait):
    assert not stalled(901, "peers", last_wait, frozen=[1])
    assert caplog.text == ""


def test_a_worker_that_freezes_before_its_first_heartbeat_is_lost_after_the_timeout():
    roster = Roster.__new__(Roster)  # without Ray
    roster.time, roster.view, roster._cluster = WatchedTime(), None, rt.Cluster(hang_timeout=10)
    member = Member(None, starting="answered", heartbeat="never answered")
    member.fetch = lambda _: Whereabouts("node", "127.0.0.1", 1)
    roster.time.now = 500  # it waited long for a node
    roster._advance_start(member)
    roster.time.now += 9
    roster._listen(member, answered=False)
    roster.time.now += 2
    with pytest.raises(MemberLostError, match="no heartbeat for 10 s"):
        roster._listen(member, answered=False)
