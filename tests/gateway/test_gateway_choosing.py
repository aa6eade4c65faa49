"""Picking workers and counting strikes, with no process."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pdserve.gateway.dialects import Via
from pdserve.gateway.flow import picking
from pdserve.gateway.flow.prompts import PromptOutline
from pdserve.gateway.flow.ticket import Ticket
from pdserve.gateway.poison import Convicts, Strikes
from pdserve.gateway.workers import WorkerLife
from pdserve.status.gateway import Worker


def life(role="decode", pool="", load=0):
    made = WorkerLife(
        Worker(id=role, life=0, model="m", role=role, url="", state="serving", pool=pool)
    )
    made.load.running = load
    return made


def pick(lives, via, **wishes):
    return picking.pick(lives, Ticket(PromptOutline(), 0, via=via, **wishes))


def end(*lives, state="dead", **fields):
    for each in lives:
        each.worker = replace(each.worker, state=state, **fields)


roles = st.sampled_from(["prefill", "decode", "direct"])
fleets = st.lists(st.builds(life, roles, st.sampled_from("ab"), st.integers(0, 3)), max_size=6)


@given(fleets, st.data())
def test_a_path_is_whole_and_of_one_pool_and_found_whenever_there_is_one(lives, data):
    kinds = {(x.worker.role, x.worker.pool) for x in lives}
    possible = any(
        role == "direct" or (role == "decode" and ("prefill", pool) in kinds)
        for role, pool in kinds
    )
    avoid = [x for x in lives if data.draw(st.booleans())]
    path = pick(lives, Via.PAIR, avoid=avoid)
    assert bool(path) == possible
    if path:
        assert [x.worker.role for x in path] in (["direct"], ["prefill", "decode"])
        assert len({x.worker.pool for x in path}) == 1


def test_the_least_loaded_is_picked_and_equals_take_turns():
    busy, first, second = life("direct", load=1), life("direct"), life("direct")
    lives = [busy, first, second]
    assert pick(lives, Via.PAIR) == (first,)
    first.load.turn = 1
    assert pick(lives, Via.PAIR) == (second,)
    assert pick(lives, Via.PAIR, keep=(busy,)) == (busy,)
    assert pick(lives, Via.PAIR, keep=(busy,), avoid=[busy, first]) == (second,)


def struck(times):
    strikes = Strikes()
    for _ in range(times):
        strikes.note([life("prefill"), decode := life()])
        end(decode)
    return strikes


def test_a_suspect_is_kept_apart_only_on_the_side_that_died():
    prefill, decode, direct = life("prefill"), life(), life("direct")
    assert struck(1).apart((prefill, decode)) == []
    assert struck(2).apart((prefill, decode)) == [decode]
    assert struck(2).apart((direct,)) == [direct]
    decode.trial["an attempt"] = "a suspect"
    assert [struck(n).allows(decode, "another") for n in range(3)] == [True, False, False]
    assert struck(2).allows(decode, "a suspect")


def test_only_a_third_death_where_it_ran_apart_convicts():
    def verdict(strikes, victim, **how):
        path = {"prefill": life("prefill"), "decode": life()}
        apart = strikes.apart(path.values())
        strikes.note(list(path.values()))
        end(path[victim], **how)
        strikes.note_trial(apart)
        return strikes.convicted

    assert verdict(struck(2), "decode")
    assert verdict(struck(2), "decode", state="hung")
    assert not verdict(struck(1), "decode")
    assert not verdict(struck(2), "prefill")
    assert not verdict(struck(2), "decode", blameless=True)
    assert not verdict(struck(2), "decode", state="draining")


def test_one_death_is_one_strike_however_often_it_is_met():
    strikes, decode = Strikes(), life()
    for _ in range(3):
        strikes.note([decode])
    assert strikes.deaths == []
    end(decode)
    assert strikes.deaths == [decode]


def test_a_conviction_expires():
    convicts = Convicts()
    convicts.add(7, now=0)
    assert [convicts.holds(7, 599), convicts.holds(7, 601), convicts.holds(8, 1)] == [1, 0, 0]
