"""Proves that schedules follow the protocol of steps.py, however the ranks and streams interleave.

The checker runs each rank's steps one at a time in queue order. No step can keep another from
running, so if this run ends, every run does. On the way it gives each action its *past*: the set
of actions that streams, events and flags force to come first. Two actions that touch the same
byte or flag, one of them to change it, must be ordered by their pasts and not merely by this run.
Then each wait is ended by the same signal, and each read sees the same write, in every run.

An attempt waits for nothing in this run, which is what it does if it gives up. Its work is done
where it is completed, but with the attempt's past. That covers every way to divide the two.

An unknown call that may have read every heap comes before the given calls, and one that may write
every heap follows them. So calls that pass one by one also pass in any sequence.

A CUDA graph does not keep the queue order. graphs.py proves that its orders end too.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fp8overlap._schedule.memory import EVERY, HEAP, OWN, SCRATCH, View
from fp8overlap._schedule.steps import (
    MAIN,
    Begin,
    Copy,
    DataStep,
    Exchange,
    Finish,
    Flag,
    FusedGemm,
    Place,
    RecordEvent,
    Reduce,
    Schedule,
    Signal,
    SmallCollective,
    Step,
    WaitEvent,
)
from fp8overlap._schedule.topology import Route

from . import rules
from .effects import Effect, awaited, effects, is_attempt, views_of
from .graphs import check_as_graphs
from .ledger import Cell, Content, Ledger, runs
from .rules import ProtocolError, Rule


class Call(NamedTuple):
    """One rank's part in a call. The caller's memory that is not named here is read-only."""

    schedule: Schedule
    #: To be written completely, and filled with NaN if the call fails.
    outputs: tuple[View, ...] = ()
    #: To be written completely, such as what a layer saves for its backward pass.
    side_outputs: tuple[View, ...] = ()
    #: Holds data from the start, and may be changed.
    updated: tuple[View, ...] = ()


def check(calls: Sequence[Sequence[Call]], route: Route) -> None:
    """Checks consecutive calls on one buffer, each given rank by rank.

    Raises:
        ProtocolError: names the first broken rule, the call, the ranks and the steps.
    """
    proof = _Proof(len(calls[0]), route)
    for call in calls:
        proof.run(call)
    proof.admit_any_call()


class _Action(NamedTuple):
    """Sets of actions are integers with one bit an action. ``past`` includes ``bit``."""

    bit: int
    past: int


@dataclass(slots=True)
class _Raised:
    """A flag that is up."""

    place: Place
    signal: _Action
    waiters: int = 0


class _Rank:
    def __init__(self, number: int, earlier: int) -> None:
        self.number = number
        self.regions = {HEAP: Ledger(Content.OUTSIDE, readers=earlier)}
        self.streams = {MAIN: earlier}
        self.events: dict[int, int] = {}
        #: Flags that are up, by whether they are LOCAL and then by channel and index. The other
        #: two places count as one, since they are one where a transport has no GPU memory.
        self.up: dict[bool, dict[tuple[int, int], _Raised]] = {False: {}, True: {}}
        #: The last action to lower them.
        self.lowered = {False: earlier, True: 0}
        #: For each peer whose acknowledgement is up, its past.
        self.acknowledged: dict[int, int] = {}
        self.steps: Sequence[Step] = ()
        self.position = 0
        self.begin = 0
        #: The past of its small collectives, whose headers show a peer's stores as a flag does.
        self.met = 0
        #: The past of each attempt that has yet to be completed, by its completion.
        self.attempts: dict[Step, int] = {}
        #: The actions whose results are NaN if the call fails.
        self.poisoned = 0

    def enter(self, call: Call) -> None:
        self.steps, self.position, self.begin = call.schedule.steps, 0, 0
        self.up[True], self.lowered[True], self.poisoned = {}, 0, 0
        self.regions = {HEAP: self.regions[HEAP], SCRATCH: Ledger(Content.OUTSIDE)}
        self.regions[HEAP].reserve(call.schedule.heap_bytes)
        self.regions[SCRATCH].reserve(call.schedule.scratch_bytes)
        results = (*call.outputs, *call.side_outputs)
        for views, content in ((results, Content.GARBAGE), (call.updated, Content.DATA)):
            for cell in (cell for view in views for cell in self.cells(view)):
                cell.content = content

    @property
    def step(self) -> Step | None:
        return self.steps[self.position] if self.position < len(self.steps) else None

    def cells(self, view: View) -> list[Cell]:
        if view.region not in self.regions:
            self.regions[view.region] = Ledger(Content.INPUT)
        return self.regions[view.region].of(view)

    def raised(self, flag: Flag) -> _Raised | None:
        found = self.up[flag.place == Place.LOCAL].get((flag.channel, flag.index))
        return found if found and found.place == flag.place else None


class _Proof:
    def __init__(self, world: int, route: Route) -> None:
        self.route = route
        self.num_calls = 0
        #: For each action after the ranks' unknown first ones: call, rank, position and step.
        self.origins: list[tuple[int, int, int, Step]] = []
        self.ranks = [_Rank(number, 1 << number) for number in range(world)]
        for rank in self.ranks:
            rank.acknowledged = {peer.number: 1 << peer.number for peer in self.peers(rank)}

    def peers(self, rank: _Rank) -> list[_Rank]:
        """The ranks whose heaps and flags a rank can reach."""
        return [] if self.route == "collective" else [p for p in self.ranks if p is not rank]

    def act(self, rank: _Rank, past: int) -> _Action:
        bit = 1 << len(self.ranks) + len(self.origins)
        self.origins.append((self.num_calls, rank.number, rank.position, rank.steps[rank.position]))
        return _Action(bit, past | bit)

    def name(self, actions: int) -> str:
        """The latest of those actions, in words."""
        index = actions.bit_length() - 1 - len(self.ranks)
        if index < 0:
            return f"an earlier call on rank {index + len(self.ranks)}"
        call, rank, position, step = self.origins[index]
        return f"{rules.describe(rank, position, step)} of call {call}"

    # A call.

    def run(self, call: Sequence[Call]) -> None:
        schedules = [part.schedule for part in call]
        for rank, part in zip(self.ranks, call, strict=True):
            rules.check_form(rank.number, len(call), self.route, part.schedule.steps)
            rules.check_streams(rank.number, part.schedule.steps)
            rank.enter(part)
        while sum(map(self.advance, self.ranks)) or self.exchange() or self.small_collective():
            pass
        stuck = [
            f"{rules.describe(rank.number, rank.position, step)} waits for {self.lacks(rank, step)}"
            for rank in self.ranks
            if (step := rank.step)
        ] or [
            f"rank {rank.number}'s next Begin would wait for {lacking}"
            for rank in self.ranks
            if (lacking := self.lacks_acknowledgement(rank))
        ]
        if stuck:
            raise ProtocolError(Rule.DEADLOCK, f"In call {self.num_calls}, {'; '.join(stuck)}")
        for rank, part in zip(self.ranks, call, strict=True):
            self.check_flags_left(rank)
            self.check_outputs(rank, part)
        rules.check_frames(schedules)
        rules.check_permutations(schedules)
        check_as_graphs([schedule.steps for schedule in schedules])
        self.num_calls += 1

    def lacks(self, rank: _Rank, step: Step) -> str | None:
        """What keeps a step from running now."""
        if isinstance(step, Exchange | SmallCollective):
            return "all ranks to make that step"
        if isinstance(step, Begin):
            return self.lacks_acknowledgement(rank)
        return next((str(flag) for flag in awaited(step) if not rank.raised(flag)), None)

    def lacks_acknowledgement(self, rank: _Rank) -> str | None:
        silent = [peer.number for peer in self.peers(rank) if peer.number not in rank.acknowledged]
        return f"rank {silent[0]}'s acknowledgement" if silent else None

    def advance(self, rank: _Rank) -> int:
        """Runs a rank until it has to wait. Returns the number of steps."""
        start = rank.position
        while (step := rank.step) and not self.lacks(rank, step):
            rank.streams[step.stream] = self.perform(rank, step, rank.streams.get(step.stream, 0))
            rank.position += 1
        return rank.position - start

    def check_flags_left(self, rank: _Rank) -> None:
        for step in rank.attempts:
            details = f"Rank {rank.number} never completes its attempt at a {type(step).__name__}"
            raise ProtocolError(Rule.WAITING, details)
        for raised in rank.up[False].values():
            details = f"{self.name(raised.signal.bit)} leaves a flag up on rank {rank.number}"
            raise ProtocolError(Rule.FLAGS, details)
        self.check_awaited(rank, local=True)

    def check_outputs(self, rank: _Rank, call: Call) -> None:
        where = f"In call {self.num_calls}, rank {rank.number}"
        for view in (*call.outputs, *call.side_outputs):
            for cell in rank.cells(view):
                if cell.content != Content.DATA or not cell.writer:
                    details = f"{where} leaves {_bytes(view, cell)} unwritten"
                    raise ProtocolError(Rule.OUTPUTS, details)
                if rank.poisoned and view in call.outputs and not cell.writer & rank.poisoned:
                    details = f"{where} may fail and leave numbers in {_bytes(view, cell)}"
                    raise ProtocolError(Rule.OUTPUTS, details)

    def admit_any_call(self) -> None:
        """A next call may write its own heap at once, and a peer's as soon as it has begun."""
        begun = {rank: rank.streams[MAIN] for rank in self.ranks}
        for rank in self.ranks:
            for past in rank.acknowledged.values():
                begun[rank] |= past
        for rank in self.ranks:
            touched = 0
            for cell in rank.regions[HEAP].cells:
                touched |= cell.writer | cell.readers
            for past in (rank.streams[MAIN], *(begun[peer] for peer in self.peers(rank))):
                if late := touched & ~past:
                    details = f"The next call may write rank {rank.number}'s heap before"
                    raise ProtocolError(Rule.OVERWRITE, f"{details} {self.name(late)} is done")

    # Steps.

    def perform(self, rank: _Rank, step: Step, past: int) -> int:
        """Runs a step after ``past``, and returns the past of the stream's next step."""
        match step:
            case RecordEvent():
                rank.events[step.event] = past
            case WaitEvent():
                past |= rank.events[step.event]
            case Begin():
                past = self.begin(rank, step, past)
            case Finish():
                past = self.finish(rank, step, past)
            case Signal():
                _, past = action = self.act(rank, past)
                self.signal(self.ranks[step.peer], step.flag, action)
            case Copy() if step.target.rank != OWN:
                _, past = action = self.act(rank, past)
                peer = self.ranks[step.target.rank]
                self.move(rank, step.source, action, peer, step.target, action)
            case Exchange() | SmallCollective():
                raise AssertionError("all ranks make such a step together")
            case FusedGemm() | Reduce() if is_attempt(step):
                rank.attempts[step._replace(patience_us=0.0)] = past
            case FusedGemm() | Reduce() if step.flags:
                past |= self.work(rank, step, self.attempt_at(rank, step, past))
            case _:
                past = self.work(rank, step, past)
        return past

    def work(self, rank: _Rank, step: DataStep, past: int) -> int:
        start = past
        for effect in effects(step):
            action = self.act(rank, start if isinstance(step, FusedGemm) else past)
            if isinstance(step, Reduce) and action.bit >> 1 & ~start & rank.poisoned:
                rank.poisoned |= action.bit  # It writes the sum of what it has read.
            past |= self.apply(rank, effect, action)
        return past

    def attempt_at(self, rank: _Rank, step: FusedGemm | Reduce, past: int) -> int:
        """The past of the attempt that a step completes."""
        where = rules.describe(rank.number, rank.position, step)
        if step not in rank.attempts:
            raise ProtocolError(Rule.WAITING, f"{where} names flags, and follows no attempt")
        for flag in step.flags:
            raised = rank.raised(flag)
            if not (raised and raised.signal.bit & past):
                raise ProtocolError(Rule.WAITING, f"{where} does not follow a wait for {flag}")
        return rank.attempts.pop(step)

    def apply(self, rank: _Rank, effect: Effect, action: _Action) -> int:
        if effect.wait:
            action = self.wait(rank, effect.wait, action)
        for view in filter(None, effect.reads):
            self.read(rank, view, action)
        for view in filter(None, effect.writes):
            for owner in self.owners(rank, view):
                self.write(owner, view, action)
        for view in effect.spoils:
            self.write(rank, view, action, Content.GARBAGE)
        if flag := effect.signal:
            for reader in [rank] if flag.place == Place.LOCAL else self.peers(rank):
                self.signal(reader, flag, action)
        return action.past

    def owners(self, rank: _Rank, view: View) -> list[_Rank]:
        """Whose memory a view of that rank's names."""
        if view.rank == EVERY:
            return self.ranks
        return [rank if view.rank == OWN else self.ranks[view.rank]]

    def begin(self, rank: _Rank, step: Begin, past: int) -> int:
        while rank.acknowledged:
            past |= rank.acknowledged.popitem()[1]
        action = self.act(rank, past)
        rank.begin = action.bit
        self.lower(rank, action, local=True)
        (effect,) = effects(step)
        return self.apply(rank, effect, action)

    def finish(self, rank: _Rank, step: Finish, past: int) -> int:
        action = self.act(rank, past)
        # A peer's Begin writes its signature. Only a flag that it raises later shows it is there.
        heard = {
            sender
            for (_, sender), raised in rank.up[False].items()
            if raised.signal.past & self.ranks[sender].begin
        }
        for (channel, _), raised in rank.up[False].items():
            if channel >= step.num_channels:
                details = f"{self.name(action.bit)} does not lower {self.name(raised.signal.bit)}"
                raise ProtocolError(Rule.FLAGS, details)
        self.lower(rank, action, local=False)
        for peer in self.peers(rank):
            if peer.number not in heard and not peer.begin & rank.met & action.past:
                details = f"{self.name(action.bit)} may read a stale signature of"
                raise ProtocolError(Rule.SIGNATURE, f"{details} rank {peer.number}")
            peer.acknowledged[rank.number] = action.past
        self.poison(rank, step.outputs, action)
        return action.past

    def poison(self, rank: _Rank, views: Sequence[View], action: _Action) -> None:
        rank.poisoned = action.bit
        for cell in (cell for view in views for cell in rank.cells(view)):
            if cell.content in (Content.OUTSIDE, Content.INPUT):
                details = f"{self.name(action.bit)} may fill memory that is not the call's with NaN"
                raise ProtocolError(Rule.OUTPUTS, details)
            if late := cell.writer & ~action.past:
                details = f"{self.name(late)} may write over the NaN of a failed call"
                raise ProtocolError(Rule.OUTPUTS, details)
            cell.writer = action.bit

    def exchange(self) -> bool:
        """Makes an exchange if all ranks have come to one. It orders nothing between them."""
        ranks, world = self.ranks, len(self.ranks)
        steps = [rank.step for rank in ranks if isinstance(rank.step, Exchange)]
        if len(steps) < world:
            return False
        actions = [
            self.act(r, r.streams[step.stream]) for r, step in zip(ranks, steps, strict=True)
        ]
        for rank, step, action in zip(ranks, steps, actions, strict=True):
            pieces = {(rank.number + step.distance) % world: step.target}
            if not step.distance:
                size = step.target.rows // world
                pieces = {r: step.target.take_rows(r * size, size) for r in range(world)}
                if size * world < step.target.rows or pieces.pop(rank.number) != step.source:
                    details = f"{self.name(action.bit)} does not gather in place"
                    raise ProtocolError(Rule.FORM, details)
            for sender, piece in pieces.items():
                theirs = steps[sender]
                if (theirs.distance, theirs.source.num_bytes) != (step.distance, piece.num_bytes):
                    details = f"{self.name(action.bit)} does not match"
                    raise ProtocolError(
                        Rule.DEADLOCK, f"{details} {self.name(actions[sender].bit)}"
                    )
                self.move(ranks[sender], theirs.source, actions[sender], rank, piece, action)
            rank.streams[step.stream] = action.past
            rank.position += 1
        return True

    def small_collective(self) -> bool:
        """Makes one if all ranks have come to it. Each then follows the start of all others."""
        steps = [rank.step for rank in self.ranks if isinstance(rank.step, SmallCollective)]
        if len(steps) < len(self.ranks):
            return False
        past = functools.reduce(operator.or_, (rank.streams[MAIN] for rank in self.ranks))
        for rank, step in zip(self.ranks, steps, strict=True):
            action = self.act(rank, rank.streams[MAIN])
            if not rules.agree(step, rank.number, steps[0]):
                details = f"{self.name(action.bit)} does not match rank 0's, or its own rows"
                raise ProtocolError(Rule.DEADLOCK, details)
            effect = Effect(None, [*views_of(step.source), step.bias], views_of(step.out))
            self.apply(rank, effect, action)
            if step.is_call:
                rank.poisoned = action.bit
            rank.met = rank.streams[MAIN] = action.past | past
            rank.position += 1
        return True

    # Flags.

    def check_lowered(self, rank: _Rank, flag: Flag, action: _Action) -> None:
        if not action.past & rank.lowered[flag.place == Place.LOCAL]:
            details = f"{self.name(action.bit)} may find rank {rank.number}'s {flag} still up"
            raise ProtocolError(Rule.FLAGS, f"{details} from an earlier call")

    def signal(self, rank: _Rank, flag: Flag, action: _Action) -> None:
        self.check_lowered(rank, flag, action)
        up = rank.up[flag.place == Place.LOCAL]
        if earlier := up.get((flag.channel, flag.index)):
            details = f"{self.name(action.bit)} raises {flag}, which is up"
            raise ProtocolError(Rule.FLAGS, f"{details} since {self.name(earlier.signal.bit)}")
        up[flag.channel, flag.index] = _Raised(flag.place, action)

    def wait(self, rank: _Rank, flag: Flag, action: _Action) -> _Action:
        self.check_lowered(rank, flag, action)
        raised = rank.raised(flag)
        assert raised is not None
        raised.waiters |= action.bit
        return _Action(action.bit, action.past | raised.signal.past)

    def check_awaited(self, rank: _Rank, local: bool) -> None:
        for raised in rank.up[local].values():
            if not raised.waiters:
                details = f"Rank {rank.number} does not wait for {self.name(raised.signal.bit)}"
                raise ProtocolError(Rule.FLAGS, f"{details} before it lowers that flag")

    def lower(self, rank: _Rank, action: _Action, local: bool) -> None:
        self.check_awaited(rank, local)
        for raised in rank.up[local].values():
            if late := raised.waiters & ~action.past:
                details = f"{self.name(action.bit)} may lower a flag before {self.name(late)}"
                raise ProtocolError(Rule.FLAGS, f"{details} has seen it")
        rank.up[local], rank.lowered[local] = {}, action.bit

    # Memory.

    def read(self, rank: _Rank, view: View, action: _Action, padding: bool = False) -> list[Cell]:
        """Returns the cells that hold garbage, which only ``padding`` allows."""
        garbage = []
        for cell in rank.cells(view):
            flaw = None
            if cell.content == Content.OUTSIDE:
                flaw = Rule.BOUNDS, "which the call has not reserved"
            elif cell.content == Content.GARBAGE and not padding:
                flaw = Rule.ARRIVAL, "where this call has put no data yet"
            elif cell.writer & action.past != cell.writer:
                flaw = Rule.ARRIVAL, f"but does not wait for {self.name(cell.writer)}"
            if flaw:
                details = f"{self.name(action.bit)} reads {_bytes(view, cell)}, {flaw[1]}"
                raise ProtocolError(flaw[0], details)
            cell.readers |= action.bit
            if cell.writer & rank.poisoned:
                rank.poisoned |= action.bit
            if cell.content == Content.GARBAGE:
                garbage.append(cell)
        return garbage

    def write(
        self, rank: _Rank, view: View, action: _Action, content: Content = Content.DATA
    ) -> None:
        for cell in rank.cells(view):
            flaw = None
            if cell.content in (Content.OUTSIDE, Content.INPUT):
                flaw = Rule.BOUNDS, "which are not the call's to write"
            elif late := (cell.writer | cell.readers) & ~action.past:
                flaw = Rule.OVERWRITE, f"but does not wait for {self.name(late)}"
            if flaw:
                details = f"{self.name(action.bit)} writes rank {rank.number}'s"
                raise ProtocolError(flaw[0], f"{details} {_bytes(view, cell)}, {flaw[1]}")
            cell.content, cell.writer, cell.readers = content, action.bit, 0

    def move(
        self, sender: _Rank, source: View, send: _Action, rank: _Rank, target: View, store: _Action
    ) -> None:
        """Dense data may travel with their padding, which is still garbage when it arrives."""
        dense = len(runs(source)) == len(runs(target)) == 1
        garbage = self.read(sender, source, send, padding=dense)
        self.write(rank, target, store)
        shift = target.offset - source.offset
        for hole in garbage:
            for cell in rank.regions[target.region].between(hole.start + shift, hole.stop + shift):
                cell.content = Content.GARBAGE


def _bytes(view: View, cell: Cell) -> str:
    return f"bytes {cell.start} to {cell.stop} of {view.region}"
