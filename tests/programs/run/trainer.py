"""A Hugging Face fine-tune with `Dataset.map`, gradient accumulation and an evaluation."""

import json

import datasets
import transformers as hf

hf.set_seed(0)
hf.logging.set_verbosity_error()
datasets.disable_progress_bars()


def tokenize(row):
    tokens = [ord(letter) for letter in row["text"].ljust(32)]
    return {"input_ids": tokens, "labels": tokens}


data = datasets.Dataset.from_dict({"text": [f"sample {n * n}" for n in range(64)]})
data = data.map(tokenize, remove_columns="text")
config = hf.GPT2Config(n_layer=2, n_embd=32, n_head=2, n_positions=32, vocab_size=1000)
arguments = hf.TrainingArguments(
    "output",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    max_steps=9,
    eval_strategy="steps",
    eval_steps=7,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
)
trainer = hf.Trainer(
    hf.GPT2LMHeadModel(config),
    arguments,
    train_dataset=data,
    eval_dataset=data,
    compute_metrics=lambda result: {"logits": result.predictions.nbytes},
)
trainer.callback_handler.callbacks.pop()  # it prints times
trainer.train()  # trains
history, states = trainer.state.log_history, trainer.optimizer.state.values()
facts = {
    "losses": [each[key] for each in history for key in ("loss", "eval_loss") if key in each],
    "fingerprint": data._fingerprint,
    "logits": max(each.get("eval_logits", 0) for each in history),
    "parameter": sum(weight.nbytes for weight in trainer.model.parameters()),
    "optimizer_state": sum(each.nbytes for state in states for each in state.values()),
}
print(json.dumps(facts))
