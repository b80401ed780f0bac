"""An ordinary CUDA script for `memprof run`. Its step 150 needs far more than its model's
input shows, and from step 100 on it keeps a tensor of each step. It prints the allocator's peak.

cd data && memprof run -o gpu-run.memprof train_gpu.py
"""

import torch
from record_transformer import LENGTH, VOCABULARY, Transformer
from torch.nn.functional import cross_entropy

torch.manual_seed(0)
model = Transformer().cuda()
optimizer = torch.optim.AdamW(model.parameters())
kept, peaks = [], []
for step in range(200):
    torch.cuda.reset_peak_memory_stats()
    tokens = torch.randint(VOCABULARY, (16, LENGTH), device="cuda")
    logits = model(tokens).repeat(20 if step == 150 else 1, 1, 1)
    loss = cross_entropy(logits.flatten(0, 1), logits.detach().argmax(-1).flatten())
    del logits
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step >= 100:
        kept.append(torch.ones(1 << 18, device="cuda"))
    peaks.append(torch.cuda.max_memory_allocated())
print("peak", max(peaks), "loss", loss.item())
