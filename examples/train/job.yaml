name: sine
command: [python3, train.py, --steps, "1200"]
workdir: .
gpus: 1
time: 10m
resumable: true
