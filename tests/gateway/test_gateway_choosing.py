"""Picking workers and counting strikes, with no process."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pdserve.gateway.attempt import Attempt
from pdserve.gateway.dialects import Via
from pdserve.gateway.flow import picking
from pdserve.gateway.flow.prompts import PromptOutline
from pdserve.gateway.flow.ticket import Ticket
from pdserve.gateway.poison import Convicts, Strikes
from pdserve.gateway.upstreams import Upstreams
from pdserve.gateway.workers import Directory, WorkerLife
from pdserve.status.gateway import Document, Model, Worker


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


def test_a_break_stays_with_the_death_that_explained_it():
    strikes, path = Strikes(), [life("prefill"), life()]
    strikes.note(path)
    end(path[1])
    strikes.explain(path)
    end(path[0])
    assert strikes.deaths == [path[1]]


@pytest.mark.parametrize(("output", "involved"), [(False, 2), (True, 1)])
def test_only_output_from_the_decode_clears_the_prefill(output, involved):
    async def attempt():
        upstreams = Upstreams(lambda _: None)
        upstreams.pool.send = lambda *_: None
        made = Attempt(upstreams, lambda _: None, lambda: True, gained=lambda: output)
        made.send((life("prefill"), life()), "POST", "/generate", {}, b"{}", alone=False)
        made.reply.on_data(b"data: {}\n\n")
        made.end("answered")
        return made

    assert len(asyncio.run(attempt()).involved) == involved


def test_the_name_of_an_unloaded_model_does_not_fall_to_the_one_that_is_left():
    directory, (kept, gone) = Directory(), (Model(name=x, state="down") for x in ("kept", "gone"))
    directory.apply(Document(sequence=1, models=(kept, gone)))
    directory.apply(Document(sequence=2, models=(kept,), any_name=True))
    assert [directory.resolve(name) for name in ("kept", "other", "gone")] == [kept, kept, None]


def test_a_conviction_expires():
    convicts = Convicts()
    convicts.add(7, now=0)
    assert [convicts.holds(7, 599), convicts.holds(7, 601), convicts.holds(8, 1)] == [1, 0, 0]
