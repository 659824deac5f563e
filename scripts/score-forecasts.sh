#!/usr/bin/env bash
# Backtests every series in TRACES/data/demand, and scores the forecasts with TRACES/checks/score_forecast.py.
# Usage: score-forecasts.sh SUNWARD TRACES [BACKTEST OPTIONS...]
set -euo pipefail

sunward=$1 demand=$2/data/demand scorer=$2/checks/score_forecast.py
shift 2
out=$(mktemp -d)
trap 'rm -r "$out"' EXIT

for series in "$demand"/*.csv; do
    "$sunward" forecast backtest "$series" --test-from "$(python3 "$scorer" --test-from "$series")" \
        --every 7h --horizon 72h --out "$out/$(basename "$series")" "$@" >/dev/null
done
python3 "$scorer" "$demand" "$out"
