"""Files in PyTorch's layouts, written by hand so that the right answer is known."""

import json
import pickle

from hypothesis import strategies as st

import memprof


def op(name, ts, dur, cat="cpu_op", tid=1, **args):
    event = {"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": tid, "ts": ts, "dur": dur}
    return event | {"args": {key.replace("_", " "): value for key, value in args.items()}}


def memory(ts, size, address, device=None, allocated=0, reserved=0, name="[memory]"):
    args = {
        "Bytes": size,
        "Addr": address,
        "Total Allocated": allocated,
        "Total Reserved": reserved,
    }
    args |= {"Device Type": int(device is not None), "Device Id": -1 if device is None else device}
    return {"ph": "i", "name": name, "pid": 1, "tid": 1, "ts": ts, "args": args}


def chrome(events, **top):
    return json.dumps({**top, "traceEvents": events}, indent=1).encode()


def entry(action, size, address=None, time=None, frames=(), **more):
    made = {"action": action, "size": size, "stream": 0, "frames": list(frames), **more}
    return made | {k: v for k, v in {"addr": address, "time_us": time}.items() if v is not None}


def frame(file, line, name="f"):
    return {"filename": file, "line": line, "name": name}


def segment(address, *blocks, device=0):
    """Each block is a size, negative if the block is free."""
    listed, at = [], address
    for size in blocks:
        state = "active_allocated" if size > 0 else "inactive"
        listed.append(
            {"address": at, "size": abs(size), "requested_size": abs(size), "state": state}
        )
        at += abs(size)
    return {"device": device, "address": address, "total_size": at - address, "blocks": listed}


def snapshot(history, segments=(), protocol=4, **more):
    data = {"segments": list(segments), "device_traces": [history], **more}
    return pickle.dumps(data, protocol)


def load(folder, content, name="file"):
    path = folder / name
    path.write_bytes(content)
    return memprof.load(path)


@st.composite
def chrome_runs(draw):
    """Events on two devices, with ties and reused addresses, and each device's replayed peak."""
    names = st.sampled_from(["aten::mm", "aten::add_", "autograd::engine::evaluate_function: B"])
    events, time, live = [], 100, {}
    level = {None: 0, 0: draw(st.integers(0, 5000))}
    peaks = {}
    for _ in range(draw(st.integers(1, 40))):
        time += draw(st.integers(0, 3))
        extra = draw(st.integers(0, 7))
        if extra < 3:
            events.append(op(draw(names), time, draw(st.integers(0, 9)), Sequence_number=extra - 1))
        elif extra == 3:
            scope = draw(st.sampled_from(["a", f"ProfilerStep#{time}", "Optimizer.step#SGD.step"]))
            events.append(op(scope, time, draw(st.integers(0, 20)), "user_annotation"))
        elif extra == 4:
            events.append(op(f"nn.Module: L_{time % 3}", time, 6, "python_function"))
        device, address = draw(st.sampled_from([None, 0])), 64 * draw(st.integers(1, 6))
        size = -live.pop((device, address), 0) or live.setdefault(
            (device, address), draw(st.integers(1, 2**40))
        )
        level[device] += size
        peaks[device] = max(peaks.get(device, 0), level[device])
        events.append(memory(time, size, address, device, level[device], 2**46))
    return events, {"cpu" if device is None else "cuda:0": peak for device, peak in peaks.items()}
