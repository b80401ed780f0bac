"""Hides Python code from the profiler's tracer, and from any trace function.

These are ctypes functions, whose calls the tracer does not see. So `suspend(state())` and
`resume(state())` in the same frame leave the tracer's call stack balanced.
"""

import ctypes

state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_switch = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
suspend = _switch(("PyThreadState_EnterTracing", ctypes.pythonapi))
resume = _switch(("PyThreadState_LeaveTracing", ctypes.pythonapi))
