"""Follows one cycle through the thunks of a compiled step.

A thunk is XLA's unit of work on a GPU: a launch, a conditional, a loop or a CUDA graph. The named
scopes that the step sets say which part of it a launch serves, and which branch a cycle takes.
"""

import collections
import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from meridian_jax.measuring.gpu_compile.dump import Dump
from meridian_jax.measuring.gpu_compile.hlo import Instruction, Module

_GRAPH, _CONDITIONAL, _LOOP = "kCommandBuffer", "kConditional", "kWhile"
_SEQUENCE = "kSequential"


@dataclasses.dataclass
class _Thunk:
    """A thunk, or a label such as `branch_0`, and what is indented under it."""

    kind: str
    instruction: Instruction | None = None
    children: list["_Thunk"] = dataclasses.field(default_factory=list)

    def walk(self) -> Iterator["_Thunk"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def scopes(self) -> list[str]:
        return [one.instruction.scope for one in self.walk() if one.instruction]


class Launch(NamedTuple):
    """One piece of GPU work in a cycle: a kernel, a library call or a copy."""

    instruction: Instruction
    scope: str  # the instruction's named scopes, or else those of the next launch with any
    turn: tuple[int, ...]  # the iteration of each loop around the launch


class CycleLaunches:
    """What the device and the host do in a cycle that drafts to the greatest depth.

    Attributes:
      module: The program's HLO.
      launches: The cycle's launches, in order.
      all_launches: The instructions of every branch, whether or not the cycle takes it.
      graphs: The number of CUDA graphs that the host launches.
      conditionals: The number of conditionals that the device evaluates inside them.
      host_waits: How often the host waits for a predicate. A loop of unknown length counts as one
        iteration and two waits, which is the least that it can take if it runs at all.
    """

    def __init__(self, dump: Dump, slots: int) -> None:
        """Follows a cycle whose attention needs `slots` slots of the KV cache."""
        self.module, self._slots = Module(dump.compiled.as_text() or ""), slots
        self.launches: list[Launch] = []
        self.graphs = self.conditionals = self.host_waits = 0
        root = self._parse(dump)
        self.all_launches = [
            one.instruction for one in root.walk() if one.instruction and not _is_control(one)
        ]
        self._run(root.children, "", (), in_graph=False)

    def bytes_moved(self, instruction: Instruction) -> int:
        """Returns what one launch reads and writes, if no cache on the chip helps."""
        written = sum(shape.nbytes for shape in self.module.written(instruction))
        if instruction.opcode == "custom-call" and "split_attention" in instruction.scope:
            # It is given the whole KV cache, and reads the filled part of one layer.
            entries, mask = (self.module.operand(instruction, n) for n in (1, 4))
            slots = min(self._slots, 32 * mask.dims[1])
            return 2 * slots * entries.nbytes // entries.dims[2] + written
        return self.module.bytes_read(instruction) + written

    def _parse(self, dump: Dump) -> _Thunk:
        named = re.findall(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)', dump.thunk_metadata)
        instructions = {int(number): self.module.instructions.get(name) for name, number in named}
        root = _Thunk(_SEQUENCE)
        parents = [(-1, root)]
        for line in dump.thunk_sequence.splitlines():
            if found := re.match(r"( *)(\d+): (\w+)", line):
                thunk = _Thunk(found[3], instructions.get(int(found[2])))
            elif found := re.match(r"( *)(\w+):\s*$", line):
                thunk = _Thunk(found[2])
            else:
                continue
            # XLA indents a loop's `condition` no further than the loop.
            depth = len(found[1])
            if thunk.kind == "condition":
                depth = next(at for at, one in reversed(parents) if one.kind == _LOOP) + 2
            while parents[-1][0] >= depth:
                parents.pop()
            parents[-1][1].children.append(thunk)
            parents.append((depth, thunk))
        return root

    def _run(
        self, thunks: list[_Thunk], outer: str, turn: tuple[int, ...], *, in_graph: bool
    ) -> None:
        own = [thunk.instruction.scope if thunk.instruction else "" for thunk in thunks]
        for index, thunk in enumerate(thunks):
            scope = f"{outer} {next(filter(None, [*own[index:], *reversed(own[:index])]), '')}"
            if thunk.kind == _CONDITIONAL:
                self.conditionals += in_graph
                self.host_waits += not in_graph
                self._run(self._taken(thunk).children, scope, turn, in_graph=in_graph)
            elif thunk.kind == _LOOP:
                assert thunk.instruction is not None
                count = thunk.instruction.attribute(r'"known_trip_count":\{"n":"(\d+)"')
                self.host_waits += 2 * (not count and not in_graph)
                parts = thunk.children[-1:] if count else thunk.children
                for number in range(int(count or 1)):
                    self._run(parts, scope, (*turn, number), in_graph=in_graph)
            elif _is_control(thunk):
                self.graphs += thunk.kind == _GRAPH
                self._run(thunk.children, outer, turn, in_graph=in_graph or thunk.kind == _GRAPH)
            elif thunk.instruction is not None:
                self.launches.append(Launch(thunk.instruction, scope, turn))

    def _taken(self, conditional: _Thunk) -> _Thunk:
        """Returns the branch that the cycle takes: by KV length, by depth, or else the longest."""
        depth = conditional.instruction.scope.count("/cond") if conditional.instruction else 0
        marks = [_mark(branch, depth) for branch in conditional.children]
        branches = list(zip(marks, conditional.children, strict=True))
        for mark, branch in branches:
            if mark.startswith("slots_") and int(mark.removeprefix("slots_")) >= self._slots:
                return branch
        if marks[-1].startswith("depth_"):
            return conditional.children[-1]
        usual = [branch for mark, branch in branches if mark != "rarely"]
        return max(usual, key=lambda one: len(one.scopes))


def _is_control(thunk: _Thunk) -> bool:
    return thunk.kind in (_GRAPH, _CONDITIONAL, _LOOP, _SEQUENCE) or not thunk.kind.startswith("k")


def _mark(branch: _Thunk, depth: int) -> str:
    """Returns the named scope that a branch opens with, given how many conditionals hold it."""
    inside = (re.findall(r"/cond/branch_\d+_fun/([^/]*)", scope) for scope in branch.scopes)
    names = collections.Counter(found[depth - 1] for found in inside if len(found) >= depth > 0)
    return names.most_common(1)[0][0] if names else ""
