name: two-nodes
# torchrun reads the rendezvous address, the node's rank and the number of workers (one for each GPU) from the
# environment.
command: [torchrun, train.py, --steps, "600"]
workdir: .
nodes: 2
gpus: 1
time: 20m
resumable: true
checkpoints: explicit
