"""A small `Trace` from a few lines of text. Indentation nests, and `;` separates statements.

    old w[4,4]:parameter g:gradient@w     alive beforehand; a role and an owner are optional
    new n[]                               made by no operator
    say h:buffer                          a role, stated at the end
    h, t~ = linear(x, weight=w)           an operator; `~` is freed inside it
    *y = relu(h)                          `*` makes an autograd node
    add_(w!, [a b])                       `!` is written to, and brackets hold a list
    del h
    node y(g):                            the backward node of what made y, and its gradients
    accumulate g:                         an AccumulateGrad
    grad:                                 gradients are on inside this node
    step:  zero_grad:  with NAME:         scopes
    module NAME:                          a module's call
    frame FILE FUNCTION:                  a Python frame

A tensor is float32 of shape [8,4], unless a shape follows its name; `[8]i` is int64.
"""

import re
from collections import defaultdict
from math import prod
from textwrap import dedent

import memprof
from memprof import inference
from memprof.trace import (
    BEFORE,
    NEVER,
    NONE,
    Evidence,
    Origin,
    RecordScope,
    RoleSource,
    Strings,
    Trace,
)

EVIDENCE = {
    "profiler": {Evidence.TIMES, Evidence.OPERATORS, Evidence.TENSORS, Evidence.LIVE_PROCESS},
    "chrome": {Evidence.TIMES, Evidence.OPERATORS},
    "snapshot": {Evidence.TIMES, Evidence.ALLOCATOR_HISTORY},
}
SCOPES = {"step": "Optimizer.step#SGD.step", "zero_grad": "Optimizer.zero_grad#SGD.zero_grad"}
TENSOR = re.compile(r"(\w+)(?:\[([\d,]*)\](i?))?(~?)(?::(\w+)(?:@(\w+))?)?")
CALL = re.compile(r"(\*?)(?:(.*?) = )?([\w:]+)\((.*)\)$")
ARGUMENT = re.compile(r"(?:(\w+)=)?(?:\[(.*?)\]|(\w+!?))")


def profile_of(text, **options):
    """The profile, and each tensor's id by name."""
    writer = Writer(text, **options)
    return memprof.MemoryProfile(inference.build(writer.trace())), writer.ids


class Writer:
    def __init__(self, text, source="profiler", device="cpu", **overrides):
        self.source, self.device, self.overrides = source, device, overrides
        self.strings, self.rows = Strings(), defaultdict(list)
        self.ids, self.tensors, self.numbers = {}, {}, {}
        self.time = self.sequence = 0
        self.open = []  # the indentation, the rows to end, and the context outside
        self.context = {"op": NONE, "frame": NONE, "call": NONE, "grad": True}
        for line in filter(str.strip, dedent(text).splitlines()):
            indent = len(line) - len(line.lstrip())
            self.close(indent)
            if line.endswith(":"):
                self.enter(indent, *line.strip()[:-1].partition(" ")[::2])
            else:
                for statement in line.split(";"):
                    self.run(statement.strip())
        self.close(0)

    def trace(self):
        tables = {
            name: kind.from_rows([[row.get(c, NONE) for c in kind.names()] for row in rows])
            for name, kind in Trace.table_types().items()
            if (rows := self.rows[name])
        }
        evidence = frozenset({*EVIDENCE[self.source], Evidence.ADDRESSES})
        return Trace(self.source, evidence, 0, self.tick(), self.strings, **tables)

    def tick(self):
        self.time += 10
        return self.time

    def add(self, table, **row):
        coded = {k: self.strings.code(v) if isinstance(v, str) else v for k, v in row.items()}
        self.rows[table].append(coded)
        return len(self.rows[table]) - 1

    def enter(self, indent, word, rest):
        outer, ending = dict(self.context), []
        if word in ("node", "accumulate"):
            made, _, given = rest.rstrip(")").partition("(")
            name, number = "torch::autograd::AccumulateGrad", NONE
            if word == "node":
                name, number = f"{made.title()}Backward0", self.numbers.get(made, NONE)
            engine = self.operator(f"autograd::engine::evaluate_function: {name}", "", number)
            self.context |= {"op": engine, "grad": False}
            scope = RecordScope.BACKWARD_FUNCTION
            self.context["op"] = self.operator(
                name, given if word == "node" else made, number, scope
            )
            ending = [("ops", self.context["op"]), ("ops", engine)]
        elif word == "module":
            parent = self.context["call"]
            self.context["call"] = self.add("calls", parent=parent, start=self.tick(), label=rest)
            ending = [("calls", self.context["call"])]
        elif word == "frame":
            (file, function), parent = rest.split(), self.context["frame"]
            self.context["frame"] = self.add(
                "frames", parent=parent, file=file, line=1, function=function
            )
        elif word == "grad":
            self.context["grad"] = True
        else:
            ending = [
                (
                    "scopes",
                    self.add("scopes", name=SCOPES.get(word, rest), start=self.tick(), thread=1),
                )
            ]
        self.open.append((indent, ending, outer))

    def close(self, indent):
        while self.open and self.open[-1][0] >= indent:
            _, ending, self.context = self.open.pop()
            for table, row in ending:
                self.rows[table][row]["end"] = self.tick()

    def run(self, statement):
        word, _, rest = statement.partition(" ")
        if word in ("old", "new", "say"):
            for tensor in TENSOR.finditer(rest):
                if word != "say":
                    self.allocate(tensor, self.context["op"], is_preexisting=word == "old")
                if tensor[5]:
                    self.state(tensor)
        elif word == "del":
            for name in rest.split():
                self.free(name, self.context["op"])
        else:
            self.call(*CALL.match(statement).groups())

    def call(self, makes_node, results, name, arguments):
        number = self.sequence if self.context["grad"] else NONE
        self.sequence += bool(makes_node)
        op = self.operator(name if "::" in name else f"aten::{name}", arguments, number)
        made = list(TENSOR.finditer(results or ""))
        for tensor in made:
            self.allocate(tensor, op)
            self.numbers[tensor[1]] = number
        for tensor in made:
            if tensor[4]:
                self.free(tensor[1], op)
        self.rows["ops"][op]["end"] = self.tick()

    def operator(self, name, arguments, number, scope=RecordScope.FUNCTION):
        op, given = len(self.rows["ops"]), []
        for position, (argument, listed, single) in enumerate(ARGUMENT.findall(arguments)):
            for each in (listed or single).split():
                given.append(self.tensors[each.rstrip("!")])
                if self.source == "profiler":
                    use = {"argument": argument or "self", "position": position, **given[-1]}
                    self.add(
                        "uses",
                        op=op,
                        allocation=self.ids[each.rstrip("!")],
                        writes="!" in each,
                        **use,
                    )
        row = {key: self.context[key] for key in ("frame", "call")}
        if self.source == "chrome":
            row["shapes"] = f"[{', '.join(each['shape'] for each in given)}]"
            row["dtypes"] = str([each["dtype"] for each in given]).replace("'", '"')
        row |= {"parent": self.context["op"], "sequence": number, "record_scope": scope}
        return self.add("ops", name=name, start=self.tick(), thread=1, **row)

    def allocate(self, tensor, op, is_preexisting=False):
        name, sizes = tensor[1], "8,4" if tensor[2] is None else tensor[2]
        shape = [int(size) for size in sizes.split(",") if size]
        self.tensors[name] = {"shape": str(shape), "dtype": "int64" if tensor[3] else "float32"}
        number = len(self.ids)
        row = {"device": self.device, "bytes": prod(shape) * (8 if tensor[3] else 4)}
        row |= {"start": BEFORE if is_preexisting else self.tick(), "end": NEVER, "op": op}
        row |= {"address": (number + 1) << 32, "tensor": number, "origin": Origin.REPORTED}
        row |= {key: self.context[key] for key in ("frame", "call")}
        self.ids[name] = self.add("allocations", thread=1, **row | self.overrides.get(name, {}))

    def free(self, name, op):
        self.rows["allocations"][self.ids[name]] |= {"end": self.tick(), "free_op": op}

    def state(self, tensor):
        name, role, owner = tensor[1], tensor[5], self.ids.get(tensor[6], NONE)
        witness = RoleSource.FILE if role.startswith("file_") else RoleSource.LIVE
        row = {"role": role.removeprefix("file_"), "witness": witness, "time": 0, "owner": owner}
        row |= {"name": name} if role in ("parameter", "buffer") else {}
        self.add("roles", allocation=self.ids[name], **row, **self.tensors[name])
