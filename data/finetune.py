"""A fine-tune of GPT-2 that is too large for an L4. Its text is random, which changes no size."""

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
texts = torch.randint(model.config.vocab_size, (256, 1024))
arguments = TrainingArguments(
    "finetuned",
    per_device_train_batch_size=32,
    bf16=True,
    report_to=[],
)
Trainer(
    model, arguments, train_dataset=[{"input_ids": each, "labels": each} for each in texts]
).train()
