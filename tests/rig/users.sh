#!/usr/bin/env bash
# Simulates one region's users: users.sh REGION JOBS SECONDS. It retries each submit until it succeeds,
# moves some jobs, cancels others, and logs the result of each submit and cancel to /witness.
region=$1 jobs=$2 seconds=$3
export SUNWARD_CLIENT=/clients/$region/research.user.json
regions=(tokyo frankfurt oregon)
RANDOM=${#region}

for ((number = 0; number < jobs; number++)); do
    while ((SECONDS * jobs < number * seconds)); do sleep 0.2; done
    key=$region$number
    flags=(--key "$key" --env "KEY=$key" --env STEPS=$((1 + RANDOM % 6)) --gpus 1 --time 30m --grace 10s --resumable --retries 20)
    ((RANDOM % 8)) || flags+=(--regions "${regions[RANDOM % 3]}")
    ((RANDOM % 25)) || flags+=(--nodes 2)
    until id=$(sunward submit "${flags[@]}" -- bash /witness/job.sh); do sleep 0.5; done
    echo "$key $id submitted" >>/witness/told
    to=${regions[RANDOM % 3]}
    case $((RANDOM % 20)) in
    0) (sleep 3 && sunward cancel "$id" >&2 && echo "$key $id cancelled" >>/witness/told || echo "$key $id doubted" >>/witness/told) & ;;
    1 | 2 | 3 | 4) (sleep 3 && sunward migrate "$id" --to "$to" >&2) & ;;
    esac
done 2>>"/witness/$region.log"
wait
