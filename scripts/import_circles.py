"""Fails if files of one crate import each other in a circle. A module may import its own children, and they it.

It reads `use` lines and paths that begin with `crate::` or `super::`. A name that a module re-exports counts
as an import of the file that defines it. Tests are left out.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]
USE = re.compile(r"\buse\s+([^;]+);")


def expand(tree: str) -> list[str]:
    """The paths of a `use` tree: `a::{b, c::d}` gives `a::b` and `a::c::d`."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        members = [group[1] + member.strip() for member in group[2].split(",") if member.strip()]
        tree = tree[: group.start()] + ",".join(members) + tree[group.end() :]
    return [path.split()[0] for path in tree.split(",")]


class Crate:
    def __init__(self, source: Path) -> None:
        self.code: dict[Module, str] = {}
        for file in source.rglob("*.rs"):
            if not file.stem.endswith(("tests", "testing")):
                parts = file.relative_to(source).with_suffix("").parts
                module = parts[:-1] if file.stem in ("mod", "lib", "main") else parts
                self.code[module] = re.sub(r"//.*", "", file.read_text().split("\nmod tests {")[0])

    def paths_in(self, module: Module) -> Iterator[Module]:
        """The items of this crate that a module names, as paths from the crate's root."""
        code = self.code[module]
        imported = [path for tree in USE.findall(code) for path in expand(tree)]
        for path in imported + re.findall(r"\b(?:crate|super)(?:::\w+)+", USE.sub("", code)):
            names = tuple(name for name in path.split("::") if name != "self")
            parents = names.count("super")
            if names[0] == "crate":
                yield names[1:]
            elif parents or (*module, names[0]) in self.code:
                yield module[: len(module) - parents] + names[parents:]

    def file_of(self, path: Module, followed: tuple[Module, ...] = ()) -> Module:
        """The module that defines an item."""
        module = next(path[:end] for end in range(len(path), -1, -1) if path[:end] in self.code)
        rest = path[len(module) :]
        for imported in self.paths_in(module):
            if rest and imported[-1:] == rest[:1] and path not in followed:
                return self.file_of(imported + rest[1:], (*followed, path))
        return module

    def circle(self) -> list[Module]:
        graph = {}
        for module in self.code:
            files = map(self.file_of, self.paths_in(module))
            graph[module] = {file for file in files if file != module[: len(file)]}
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            return list(reversed(error.args[1]))
        return []


def main() -> None:
    root = Path(__file__).parent.parent
    problems = []
    for source in sorted([*root.glob("crates/*/src"), root / "bench/load/src"]):
        if circle := Crate(source).circle():
            steps = " imports ".join("::".join(module) for module in circle)
            problems.append(
                f"{source.relative_to(root)}: {steps}; move what they share into a file of its own"
            )
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
