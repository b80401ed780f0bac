"""Recording a script that knows nothing of memprof: the probes' listener."""

import sys
import threading
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch

from memprof.recording import guard
from memprof.recording.safety import is_safe_point
from memprof.recording.script import muting, probes
from memprof.recording.script.activity import Activity, Kind, Work, describe
from memprof.recording.script.schedule import Request
from memprof.recording.script.step_counter import StepCounter
from memprof.recording.script.window_controller import WindowController
from memprof.trace import Trace

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Follower(Protocol):
    """Hears of each outermost call, backward pass and update, and may end the process there."""

    def before_work(self, work: Work, subject: object, arguments: list[Any]) -> None: ...

    def after_work(self, kind: Kind, step_counter: StepCounter) -> None: ...


def _guarded(
    method: Callable[Concatenate["Session", _Arguments], _Result],
) -> Callable[Concatenate["Session", _Arguments], _Result | None]:
    """A fault ends the recording with one line, and the script goes on."""

    @wraps(method)
    def guarded(
        self: "Session", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result | None:
        was_inside, probes.thread.is_inside = probes.thread.is_inside, True
        try:
            return method(self, *args, **kwargs)
        except BaseException as error:
            is_own = guard.is_scripts_own(error)
            cause = "a signal's handler interrupted it" if is_own else guard.one_line(error)
            self._give_up(cause)
            if is_own:
                raise
            return None
        finally:
            probes.thread.is_inside = was_inside
            self._controller.signals.release(sys._getframe(1))

    return guarded


class Session:
    """One thread at a time is listened to: the one that holds `_turn`."""

    def __init__(
        self,
        request: Request,
        deliver: Callable[[Trace], None],
        complain: Callable[[str], None],
        follower: Follower | None = None,
    ) -> None:
        self._controller = WindowController(request, deliver, self._pull)
        self._complain, self._follower = complain, follower
        self._turn = threading.RLock()
        self._activity: Activity | None = None
        self._is_over = self._is_child = self._has_complained = False

    @property
    def has_begun(self) -> bool:
        """Whether a model, a backward pass or an optimizer has been called."""
        return self._controller.has_begun

    @_guarded
    def attach(self) -> None:
        probes.install(self)
        muting.install()
        if self._follower is None:  # a simulation's CPU memory is not that of a real run
            self._controller.count_cpu_memory()

    def enter(self, work: Work, subject: object, arguments: list[Any], frame: FrameType) -> bool:
        if self._is_child:
            return False
        if not self._turn.acquire(blocking=False):
            self._controller.run_warnings.ran_elsewhere |= torch._C._current_graph_task_id() == -1
            return False
        is_heard = False
        try:
            if self._follower:
                self._follower.before_work(work, subject, arguments)
            is_heard = bool(self._enter(work, subject, arguments, frame))
        except BaseException:  # from a handler of the script's, so the work will not begin
            self._activity = None
            self.make_way()
            raise
        finally:
            if not is_heard:
                self._turn.release()
        return is_heard

    @_guarded
    def _enter(self, work: Work, subject: object, arguments: list[Any], frame: FrameType) -> bool:
        if self._is_over:
            self._controller.drop()
            return False
        if not self._controller.is_free_here():
            self._controller.run_warnings.ran_elsewhere = True
            return False
        if not is_safe_point(frame):
            self._controller.run_warnings.was_traced = True
            return False
        self._controller.untie()
        self._activity = describe(work, subject, arguments, frame)
        self._controller.begin(self._activity)
        self._controller.look(work, frame, arguments)
        return True

    @_guarded
    def glance(self, frame: FrameType) -> None:
        if not self._is_over:
            self._controller.glance(frame)

    def leave(self, error: BaseException | None) -> None:
        try:
            kind = self._activity and self._activity.kind
            self._leave(error)
            if self._follower and kind and error is None:
                self._follower.after_work(kind, self._controller.step_counter)
        finally:
            self._turn.release()

    @_guarded
    def _leave(self, error: BaseException | None) -> None:
        activity, self._activity = self._activity, None
        if self._is_over:
            self._controller.drop()
        elif activity:
            self._controller.end(activity, error)

    @_guarded
    def make_way(self) -> None:
        if not self._is_over and self._controller.is_open_here() and is_safe_point(sys._getframe()):
            with self._turn:
                self._controller.interrupt(self._activity)

    @_guarded
    def _pull(self, hands_over: bool) -> None:
        with self._turn:
            self._controller.run_warnings.has_threads |= hands_over
            self._controller.drop() if self._is_over else self._controller.interrupt(None)

    def note_profiler(self, is_running: bool) -> None:
        self._controller.note_profiler(is_running)

    @_guarded
    def fail(self, error: BaseException, is_fatal: bool = True) -> None:
        """An exception that ends the script or one of its threads, or one that it was spared."""
        if is_fatal and not self._is_over:
            self._controller.note_ending(error)
        if not self._is_over and self._turn.acquire(blocking=False):
            try:
                self._controller.fail(error, is_fatal)
            finally:
                self._turn.release()

    @_guarded
    def take_stock(self) -> None:
        if not self._is_over and self._turn.acquire(blocking=False):
            try:
                self._controller.take_stock()
            finally:
                self._turn.release()

    def note_process(self) -> None:
        self._controller.run_warnings.has_children = True

    def abandon(self) -> None:
        self._is_over = self._is_child = True
        self._controller.disown()

    @_guarded
    def finish(self) -> None:
        """A daemon thread may still be at work, and then its window stays as last read."""
        if not self._is_over:
            self._is_over = True
            self._controller.finish()

    def why_nothing(self) -> str:
        return self._controller.run_warnings.why_nothing()

    def _give_up(self, cause: str) -> None:
        self._is_over = True
        try:
            self._controller.drop()
        except RuntimeError as error:  # the profiler is off even so
            cause += f"; then {guard.one_line(error)}"
        if not self._has_complained:
            self._has_complained = True
            self._complain(f"recording stopped, and the script goes on without it ({cause}).")
