"""Noticing an input that is larger than every earlier one, in its elements or along one axis."""

from memprof.recording.script.activity import Activity, Kind

_FIRST_MARGIN, _MARGIN_STEP, _LAST_MARGIN = 1.02, 0.04, 1.25
_MAX_KINDS = 1000  # a script may make a new model for each call


class InputSizes:
    def __init__(self) -> None:
        # Inputs are compared with those that have as many axes, so that the axes correspond.
        self._largest: dict[tuple[Kind, int], tuple[int, ...]] = {}
        self._growing: set[Kind] = set()
        self._margin = _FIRST_MARGIN

    def is_new_largest(self, activity: Activity) -> bool:
        """Takes each activity, and says whether its input exceeds the largest by the margin.

        An input that grows with every call, as in generation, does so only the first time.
        """
        sizes, key = (activity.elements, *activity.axes), (activity.kind, len(activity.axes))
        largest = self._largest.get(key)
        if largest is None:
            if len(self._largest) < _MAX_KINDS:
                self._largest[key] = sizes
            return False
        self._largest[key] = tuple(map(max, sizes, largest))
        if self._largest[key] == largest:
            self._growing.discard(activity.kind)
            return False
        was_growing = activity.kind in self._growing
        self._growing.add(activity.kind)
        pairs = zip(sizes, largest, strict=True)
        return not was_growing and any(new > old * self._margin for new, old in pairs)

    def raise_margin(self) -> None:
        """After each jump that is recorded, so that batches of random lengths cost little."""
        self._margin = min(self._margin + _MARGIN_STEP, _LAST_MARGIN)
