"""Hiding a stretch of Python from the profiler's tracer, and from any trace function.

These are foreign functions, whose calls the tracer does not see. So `suspend(state())` and
`resume(state())` in one frame leave its stack as it was.
"""

import ctypes

state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_switch = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
suspend = _switch(("PyThreadState_EnterTracing", ctypes.pythonapi))
resume = _switch(("PyThreadState_LeaveTracing", ctypes.pythonapi))
