"""Figures are printed as Markdown, a row as soon as it is known."""

import math


def heading(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def figure(value: float, unit: str = "") -> str:
    """To three digits, or to the unit."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{min(decimals, 2)}f} {unit}".strip()
