"""Scripts whose largest step comes late. It holds 4 GiB."""

import sys

import torch
from torch import nn

critic, artist = nn.Linear(512, 512).cuda(), nn.Linear(512, 512).cuda()
small, way = torch.ones(8, 512, device="cuda"), sys.argv[1]


def step(model, optimizer, rows):
    model(torch.ones(rows, 512, device="cuda")).sum().backward()
    optimizer.step()


if way == "evaluates first":
    with torch.no_grad():
        for _ in range(150):
            critic(small)
    optimizer = torch.optim.SGD(critic.parameters())
    while True:
        step(critic, optimizer, 1 << 20)
first, second = (torch.optim.SGD(each.parameters()) for each in (critic, artist))
while True:
    for _ in range(5):
        step(critic, first, 8)
    step(artist, second, 1 << 20)
