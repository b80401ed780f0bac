"""`record()` against the CUDA allocator's own peak. It needs a GPU with 16 GiB.

python -m benchmarks.gpu [RESULTS.json]
"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers as hf

import memprof
from benchmarks.common import MIB

VOCABULARY, BATCH = 8192, (4, 512)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
}


def llama(attention="sdpa", dtype=torch.float32, heads=8):
    config = hf.LlamaConfig(**SIZES, num_key_value_heads=heads, attn_implementation=attention)
    config.eos_token_id = None
    return hf.LlamaForCausalLM(config).to("cuda", dtype)


def mixtral():
    config = hf.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=4)
    return hf.MixtralForCausalLM(config).to("cuda", torch.bfloat16)


def training(build=llama, autocast=False, reentrant=None, flash=False, **optimizer_options):
    model, tokens = build().train(), torch.randint(VOCABULARY, BATCH, device="cuda")
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    optimizer = torch.optim.AdamW(model.parameters(), **optimizer_options)
    if flash:  # with the others off, a run that cannot use it fails
        torch.backends.cuda.enable_math_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)

    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def generation():
    model = llama(dtype=torch.bfloat16).eval()
    prompt = torch.randint(VOCABULARY, (16, 64), device="cuda")
    return model, lambda: model.generate(prompt, max_new_tokens=16, do_sample=False)


def convolutions():
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=10)).cuda().train()
    images, labels = torch.randn(16, 3, 224, 224).cuda(), torch.randint(10, (16,)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step():
        model(images, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


FLASH = partial(training, autocast=True, flash=True)
WORKLOADS = {
    "float32": training,
    "eager attention": partial(training, partial(llama, "eager")),
    "autocast": partial(training, autocast=True),
    "flash attention": FLASH,
    "flash, grouped queries": partial(FLASH, partial(llama, heads=2)),
    "flash, checkpointed": partial(FLASH, reentrant=False),
    "flash, reentrant checkpoints": partial(FLASH, reentrant=True),
    "bfloat16, fused AdamW": partial(training, partial(llama, dtype=torch.bfloat16), fused=True),
    "experts": partial(training, mixtral),
    "generation": generation,
    "ResNet-50": convolutions,
}


def measure(name, warm):
    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    model, step = WORKLOADS[name]()
    for _ in range(warm):
        step()
    torch.cuda.reset_peak_memory_stats()
    with memprof.record() as recording:
        for _ in range(2):
            step()
    peak = memprof.categorize(recording).peak()
    return {
        "workload": name,
        "warm_up_steps": warm,
        "allocated_bytes": torch.cuda.max_memory_allocated(),
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        "weight_bytes": sum(weight.nbytes for weight in model.parameters()),
        "recorded_bytes": peak.bytes,
        "recorded_categories": peak.by("category").to_dict(),
    }


def main():
    cases = [(name, warm) for name in WORKLOADS for warm in (0, 2)]
    # The allocator remembers earlier work, so each case has a process of its own.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(6, context, max_tasks_per_child=1) as pool:
        rows = list(pool.map(measure, *zip(*cases, strict=True)))
    for row in rows:
        true, recorded = row["allocated_bytes"], row["recorded_bytes"]
        name = f"{row['workload']}, after {row['warm_up_steps']} steps"
        print(f"{name:45} {true / MIB:8.1f} MiB, off by {recorded - true} B")
    if sys.argv[1:]:
        versions = {"torch": torch.__version__, "transformers": hf.__version__}
        results = {"gpu": torch.cuda.get_device_name(), **versions, "runs": rows}
        Path(sys.argv[1]).write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
