"""A plain PyTorch script, which overwrites its save in place with torch.save."""

import hashlib
import os
import sys
import time

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
optimizer, step = torch.optim.Adam(model.parameters(), lr=0.01), 0
if os.path.exists("checkpoint.pt"):
    saved = torch.load("checkpoint.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
print(f"starts at step {step}")
while step < 300:
    x = torch.rand(64, 1, generator=torch.Generator().manual_seed(step)) * 6 - 3
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), x.sin()).backward()
    optimizer.step()
    step += 1
    print(f"is at step {step}")
    time.sleep(float(sys.argv[1]))
    if step % 2 == 0:
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "checkpoint.pt"
        )
weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
print("result", hashlib.sha256(weights.tobytes()).hexdigest())
