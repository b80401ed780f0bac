"""Starts profilers of its own while memprof's is running."""

import cProfile
import pstats
import sys

from loop import step, torch

step()
with torch.profiler.profile(with_stack=True) as prof:
    step()
names = [event.name for event in prof.events()]
print(names.count("aten::addmm"))
step()
with cProfile.Profile() as python:
    step()
print([count for (*_, name), (count, *_) in pstats.Stats(python).stats.items() if name == "randn"])
print([own[0] for (*_, name), own in pstats.Stats(python).stats.items() if name == "forward"])
step()
calls, earlier = [], sys.getprofile()
sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name))
step()
sys.setprofile(earlier)
print(calls.count("forward") > 0)
plan = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=1)
with torch.profiler.profile(schedule=plan) as prof:
    for _ in range(9):
        step()
        prof.step()
print(sum(event.name == "aten::addmm" for event in prof.events()))
