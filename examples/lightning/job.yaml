name: lightning
# Lightning reads the rendezvous address and the node's rank from the environment, and starts a worker for
# each GPU.
command: [python3, train.py, --steps, "600"]
workdir: .
nodes: 2
gpus: 1
time: 20m
resumable: true
checkpoints: explicit
