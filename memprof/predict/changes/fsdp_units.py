"""The modules that FSDP would shard separately, and when each runs forward and backward."""

import numpy as np

from memprof.errors import EvidenceError
from memprof.graph.phases import FORWARD
from memprof.predict.modules import folded_names
from memprof.predict.step import Step
from memprof.trace import NONE, Category, Ints, pick
from memprof.trace.columns import scatter_add, scatter_max, scatter_min
from memprof.trace.nesting import latest, nearest


class FsdpUnits:
    """A unit is a repeated layer, or a root module, which owns the weights outside all layers.
    Columns are over the units' forward calls, in order."""

    def __init__(self, step: Step) -> None:
        table, modules = step.facts.table, step.facts.modules
        trace, run, strings = table.trace, table.run_index, table.strings
        layers = modules.layers
        self.layer_names = folded_names(layers) or "none"
        is_layer = modules.calls_of(layers)
        is_unit = is_layer | (modules.has_run & (trace.calls.parent == NONE))
        self.calls = np.flatnonzero(is_unit)[np.argsort(trace.calls.start[is_unit], kind="stable")]
        codes, self.unit = np.unique(run.places.call_module[self.calls], return_inverse=True)
        self.count, self.is_root = len(codes), ~is_layer[self.calls]
        number = {name: at for at, name in enumerate(strings.decode(codes))}
        unit_of_row = strings.map(table.rows.module, lambda name: _enclosing_unit(name, number))
        self.of_weight = np.where(table.labelled(Category.PARAMETER), unit_of_row, NONE)
        if not (self.of_weight >= 0).any():
            raise EvidenceError(
                "shard needs the weights of modules, and this trace shows none. Record a model "
                "made of nn.Module with memprof.record()."
            )
        weights = table.rows.take(self.of_weight >= 0)
        self.device = int(scatter_add(weights.device, weights.bytes, len(strings.texts)).argmax())

        position = scatter_max(self.calls, np.arange(len(self.calls)), len(is_unit))
        self.root = position[trace.calls.outermost()[self.calls]]
        of_op = pick(position, pick(nearest(trace.calls.parent, is_unit), trace.ops.call))
        call = pick(np.where(run.phases.of_op == FORWARD, of_op, NONE), run.autograd.forward)
        nodes = np.flatnonzero((call >= 0) & (run.autograd.node == np.arange(len(call))))
        nodes, call = np.tile(nodes, 2), np.append(call[nodes], self.root[call[nodes]])
        first, last = (
            scatter_min(call, nodes, len(self.calls)),
            scatter_max(call, nodes, len(self.calls)),
        )
        self.backward_pass = pick(run.phases.span_of_op, last)
        pass_end = pick(step.phases.end, self.backward_pass)

        start, end = (
            step.clock(trace.calls.start[self.calls]),
            step.clock(trace.calls.end[self.calls]),
        )
        # `times` has four rows: the start and end of each call's forward, and of its backward.
        # Where times are equal, the root starts before its layers, and ends after them.
        backward_start = np.where(first >= 0, pick(step.ops.start, first) - self.is_root, end)
        backward_end = np.where(self.is_root, pass_end, pick(step.ops.end, last) - 1)
        self.times = np.stack([start, end, backward_start, np.where(first >= 0, backward_end, end)])

        order = np.arange(len(self.calls))
        is_followed = np.append(self.root[1:] == self.root[:-1], False)
        self.next_in_forward = np.where(is_followed, order + 1, NONE)
        back = order[first >= 0][np.argsort(backward_start[first >= 0], kind="stable")]
        self.previous_in_backward = np.full(len(order), NONE)
        is_same_pass = self.backward_pass[back[1:]] == self.backward_pass[back[:-1]]
        self.previous_in_backward[back[1:][is_same_pass]] = back[:-1][is_same_pass]

    def next_to_finish(self, unit: Ints, time: Ints) -> Ints:
        """Returns the call of each `unit` whose backward is the next to end after `time`."""
        own = np.flatnonzero(self.backward_pass >= 0)
        return pick(own, latest(self.unit[own], -self.times[-1][own], unit, -time))


def _enclosing_unit(module: str, units: dict[str, int]) -> int:
    """Returns the innermost unit that is or contains the module."""
    while module and module not in units:
        module = module.rpartition(".")[0]
    return units.get(module, NONE)
