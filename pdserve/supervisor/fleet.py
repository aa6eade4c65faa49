"""From the workers that exist to those that are wanted, one step at a time. Pure.

It looks only at where things stand, never at how they came to. So a goal may change halfway, and
a rollback is just the way to the old goal.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from pdserve.supervisor.recipes import Recipe, Wanted
from pdserve.topology.model import Role
from pdserve.topology.schema import MAX_GPUS


@dataclass(frozen=True)
class Member:
    id: str
    recipe: Recipe
    gpu_ids: tuple[int, ...]
    serving: bool = True
    joining: bool = False  # new, and on its way to serving by itself
    leaving: bool = False
    can_switch: bool = False  # to the other side, in place


@dataclass(frozen=True)
class Room:
    cards: frozenset[int]
    slots: int = 1  # workers to a card
    lost: frozenset[int] = frozenset()
    budget: int = MAX_GPUS  # ids from here on are no longer ours to use

    def keeps(self, gpu_ids: Collection[int]) -> bool:
        return self.lost.isdisjoint(gpu_ids) and all(gpu < self.budget for gpu in gpu_ids)


@dataclass(frozen=True)
class Add:
    wanted: Wanted
    cards: frozenset[int]  # to choose from


@dataclass(frozen=True)
class Remove:
    id: str
    cause: str


@dataclass(frozen=True)
class Switch:
    id: str
    wanted: Wanted


Step = Add | Remove | Switch


def match(
    wanted: Sequence[Wanted], members: Sequence[Member], room: Room
) -> tuple[list[Wanted], list[Member]]:
    """What is missing, and who is surplus. Those that do not serve are the first to be that."""
    spare = sorted((m for m in members if not m.leaving), key=lambda m: not m.serving)
    sound = [member for member in spare if room.keeps(member.gpu_ids)]
    missing = dict(enumerate(wanted))
    for pinned in (True, False):
        claimed = _claimed(missing.values()) if room.slots == 1 else set()
        for index, want in list(missing.items()):
            if bool(want.gpu_ids) != pinned:
                continue
            for member in sound:
                seated = want.gpu_ids == member.gpu_ids or (
                    not pinned and claimed.isdisjoint(member.gpu_ids)
                )
                if member.recipe == want.recipe and seated:
                    del missing[index]
                    sound.remove(member)
                    spare.remove(member)
                    break
    return list(missing.values()), spare


def next_step(wanted: Sequence[Wanted], members: Sequence[Member], room: Room) -> Step | None:
    """None if all is as wanted, if it has to wait, or if the rest cannot be had."""
    missing, surplus = match(wanted, members, room)
    for member in surplus:
        if lost := room.lost.intersection(member.gpu_ids):
            return Remove(member.id, f"GPU {min(lost)} has gone")
        if not member.serving:
            return Remove(member.id, "no longer wanted")
    missing = [want for want in missing if room.cards.issuperset(want.gpu_ids or ())]
    for want in missing:
        for member in reversed(surplus):
            if _can_become(member, want) and _is_expendable(member, wanted, members):
                return Switch(member.id, want)
    for want in missing:
        if len(cards := _free_for(want, missing, members, room)) >= want.recipe.tp:
            return Add(want, cards)
    if victim := _make_room(missing, surplus, wanted, members, room):
        return Remove(victim.id, "makes room")
    coming = {w.recipe.model for w in missing} | {m.recipe.model for m in members if m.joining}
    staying = {want.recipe.model for want in wanted}
    for member in reversed(surplus):
        # A model that goes altogether may be what any newcomer replaces.
        if not (member.recipe.model in coming if member.recipe.model in staying else coming):
            return Remove(member.id, "no longer wanted")
    return None


def _claimed(missing: Collection[Wanted]) -> set[int]:
    return {card for want in missing for card in want.gpu_ids or ()}


def _free_for(
    want: Wanted, missing: Sequence[Wanted], members: Sequence[Member], room: Room
) -> frozenset[int]:
    load = Counter(card for member in members for card in member.gpu_ids)
    if not want.gpu_ids:
        load.update(card for other in missing for card in other.gpu_ids or ())
    return frozenset(card for card in want.gpu_ids or room.cards if load[card] < room.slots)


def _can_become(member: Member, want: Wanted) -> bool:
    sides = {member.recipe.role, want.recipe.role} == {Role.PREFILL, Role.DECODE}
    alike = replace(member.recipe, role=want.recipe.role) == want.recipe
    return member.can_switch and sides and alike and want.gpu_ids in (None, member.gpu_ids)


def can_serve(model: str, members: Collection[Member]) -> bool:
    roles = {m.recipe.role for m in members if m.recipe.model == model and m.serving}
    return Role.DIRECT in roles or len(roles) == 2


def _is_expendable(member: Member, wanted: Sequence[Wanted], members: Sequence[Member]) -> bool:
    model = member.recipe.model
    others = [other for other in members if other is not member and not other.leaving]
    return can_serve(model, others) or all(want.recipe.model != model for want in wanted)


def _make_room(
    missing: Sequence[Wanted],
    surplus: Sequence[Member],
    wanted: Sequence[Wanted],
    members: Sequence[Member],
    room: Room,
) -> Member | None:
    """Those that the goal has no place for go together. Those that are only being replaced go one
    at a time, and the last that a model cannot do without goes only if nothing else can.
    """
    staying = [member for member in members if not member.leaving]
    claimed = _claimed(missing)
    needed = sum(want.recipe.tp for want in missing)
    free = len(room.cards) * room.slots - sum(c in room.cards for m in staying for c in m.gpu_ids)
    blocked = any(len(_free_for(w, missing, staying, room)) < w.recipe.tp for w in missing)
    if not blocked and needed <= free:
        return None
    in_the_way = [member for member in surplus if not claimed.isdisjoint(member.gpu_ids)]
    only_pinned = all(want.gpu_ids for want in missing)
    useful = [member for member in surplus if not room.cards.isdisjoint(member.gpu_ids)]
    candidates = (in_the_way if only_pinned else useful)[::-1]
    first = missing[0].recipe if missing else None
    candidates.sort(key=lambda m: (m not in in_the_way, not first or m.recipe.role != first.role))

    def ranks(recipes: Collection[Recipe], like: Recipe) -> int:
        return sum(r.tp for r in recipes if (r.model, r.role) == (like.model, like.role))

    have, want = [m.recipe for m in staying], [w.recipe for w in wanted]
    expendable = [member for member in candidates if _is_expendable(member, wanted, members)]
    for member in expendable:
        if ranks(have, member.recipe) - member.recipe.tp >= ranks(want, member.recipe):
            return member
    if any(member.joining or member.leaving for member in members):
        return None
    return next(iter(expendable or candidates), None)


@dataclass(frozen=True)
class Rehearsal:
    steps: list[Step]
    down: set[str]  # models that cannot serve at some point
    missing: list[Wanted]  # at the end


def rehearse(wanted: Sequence[Wanted], members: Sequence[Member], room: Room) -> Rehearsal:
    """What happens if every step goes well."""
    now = [replace(m, joining=False) for m in members if not m.leaving]
    models = {w.recipe.model for w in wanted if can_serve(w.recipe.model, now)}
    steps: list[Step] = []
    down: set[str] = set()
    while step := next_step(wanted, now, room):
        steps.append(step)
        old = None if isinstance(step, Add) else next(m for m in now if m.id == step.id)
        now = [member for member in now if member is not old]
        if not isinstance(step, Remove):
            cards = step.cards if isinstance(step, Add) else old.gpu_ids if old else ()
            load = Counter(card for member in now for card in member.gpu_ids)
            emptiest = sorted(cards, key=lambda card: (load[card], card))
            seat = step.wanted.gpu_ids or tuple(emptiest[: step.wanted.recipe.tp])
            now.append(Member(f"new-{len(steps)}", step.wanted.recipe, seat))
        pools = {member.recipe.pool for member in now}
        down |= {
            model
            for model in models
            if not any(can_serve(model, [m for m in now if m.recipe.pool == p]) for p in pools)
        }
    return Rehearsal(steps, down, match(wanted, now, room)[0])
