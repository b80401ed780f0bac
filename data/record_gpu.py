"""Records the GPU samples, with the transformer of record_transformer.py. It needs a CUDA device.

cd data && python record_gpu.py training
PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python record_gpu.py snapshot
"""

import gzip
import pickle
import sys
from pathlib import PurePath

import torch
from record_transformer import LENGTH, VOCABULARY, Transformer
from torch.nn.functional import cross_entropy

import memprof
from memprof.semantics.frames import short_path


def trainer():
    torch.manual_seed(0)
    model = Transformer().cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch):
        tokens = torch.randint(VOCABULARY, (batch, LENGTH), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def training():
    step = trainer()
    with memprof.record() as recording:
        for _ in range(3):
            step(64)
    memprof.categorize(recording).save("gpu-training.memprof")
    print("peak", torch.cuda.max_memory_allocated())


def snapshot():
    torch.cuda.memory._record_memory_history(stacks="python")
    step = trainer()
    for batch in (64, 256, 32):
        step(batch)
    taken = torch.cuda.memory._snapshot()
    blocks = [block for segment in taken["segments"] for block in segment["blocks"]]
    for entry in (*taken["segments"], *blocks, *taken["device_traces"][0]):
        for frame in entry.get("frames", ()):  # the sample names no folder of its machine
            path = PurePath(short_path(frame["filename"]))
            frame["filename"] = path.name if path.is_absolute() else str(path)
    with gzip.open("gpu-expandable.pickle.gz", "wb") as file:
        pickle.dump(taken, file)
    print("peak", torch.cuda.max_memory_allocated(), "reserved", torch.cuda.max_memory_reserved())


if __name__ == "__main__":
    {"training": training, "snapshot": snapshot}[sys.argv[1]]()
