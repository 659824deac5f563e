"""A Hugging Face Trainer script, with save_steps, data loader workers and TensorBoard logs."""

import hashlib
import os
import sys
import time

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint


class Report(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        print(f"starts at step {state.global_step}")

    def on_step_end(self, args, state, control, **_):
        print(f"is at step {state.global_step}")
        time.sleep(float(sys.argv[1]))


transformers.set_seed(0)
dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
shape = transformers.GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2, **dropout)
counting = (torch.randint(48, (4096, 1)) + torch.arange(16)).tolist()
arguments = transformers.TrainingArguments(
    "outputs",
    max_steps=300,
    save_steps=10,
    save_total_limit=2,
    logging_steps=1,
    dataloader_num_workers=2,
    report_to="tensorboard",
    use_cpu=True,
    disable_tqdm=True,
)
data = [{"input_ids": tokens, "labels": tokens} for tokens in counting]
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(shape), arguments, train_dataset=data, callbacks=[Report()]
)
trainer.train(resume_from_checkpoint=get_last_checkpoint("outputs") if os.path.isdir("outputs") else None)
weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().numpy()
print("result", hashlib.sha256(weights.tobytes()).hexdigest())
