name: huggingface
command: [torchrun, train.py, --steps, "600"]
workdir: .
nodes: 2
gpus: 1
time: 20m
resumable: true
checkpoints: explicit
