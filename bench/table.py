"""Prints results as Markdown tables, one row at a time as they are measured."""

import math


def heading(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def figure(value: float, unit: str = "") -> str:
    """Formats a number with three significant digits, but at most two decimals and all integer digits."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{min(decimals, 2)}f} {unit}".strip()
