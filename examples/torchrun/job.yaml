name: two-nodes
# torchrun finds its rendezvous, its rank and a worker for each GPU in the environment.
command: [torchrun, train.py, --steps, "600"]
workdir: .
nodes: 2
gpus: 1
time: 20m
resumable: true
checkpoints: explicit
