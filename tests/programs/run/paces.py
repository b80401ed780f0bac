"""Five critic steps for each of the generator's. With an argument it records all of itself."""

import contextlib
import sys

import torch
from torch import nn

import memprof

critic, generator = (nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)) for _ in "ab")
critic_optimizer, generator_optimizer = (
    torch.optim.Adam(m.parameters()) for m in (critic, generator)
)
with memprof.record() if sys.argv[1:] else contextlib.nullcontext() as recording:
    for _ in range(4):
        for _ in range(5):
            with torch.no_grad():
                fake = generator(torch.randn(2048, 256))
            critic(fake).mean().backward()
            critic_optimizer.step()
            critic_optimizer.zero_grad()
        critic(generator(torch.randn(2048, 256))).mean().backward()
        generator_optimizer.step()
        generator_optimizer.zero_grad()
        critic_optimizer.zero_grad()
if recording:
    print(memprof.categorize(recording).peak().bytes)
