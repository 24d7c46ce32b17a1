"""Fails on an import cycle among a crate's top-level modules, or among the core's layers.

It also fails if a client of the runtime's low level reaches past it into the core. A name that a
`lib.rs` or `mod.rs` re-exports counts as an import of the module that it comes from. Comments,
strings and test modules are left out.
"""

import graphlib
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

RUNTIME = Path("platform/runtime/src")
# The runtime's modules that make up its API or assemble it. All the others are clients.
MAY_USE_CORE = {"cancel", "lowlevel", "runtime", "testing", "thread", "time"}

Graph = dict[str, dict[str, Path]]

NOT_CODE = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\b[bc]?r(\#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
TEST_MODULE = re.compile(r"#\[cfg\((?:all\()?test\b[^\]]*\]\s*(?:pub\S* )?mod (\w+)\s*(;|\{.*?\n\})", re.DOTALL)
TOKEN = re.compile(r"\w+|::|\S")


def code(file: Path) -> str:
    return NOT_CODE.sub(" ", file.read_text())


def read_tree(tokens: list[str], at: int, prefix: list[str]) -> tuple[list[list[str]], int]:
    """Expands a path such as `a::{b, c::d as e}`. Each result ends with the name that it binds."""
    path = list(prefix)
    while True:
        if tokens[at] == "{":
            paths: list[list[str]] = []
            while tokens[at] != "}" and tokens[at + 1] != "}":
                found, at = read_tree(tokens, at + 1, path)
                paths += found
            return paths, at + (1 if tokens[at] == "}" else 2)
        path.append(tokens[at])
        if tokens[at + 1] == "as":
            return [[*path, tokens[at + 2]]], at + 3
        if tokens[at + 1] != "::":
            return [[*path, path[-1]]], at + 1
        at += 2


def paths_from(text: str, starts: set[str]) -> Iterator[list[str]]:
    tokens = [*TOKEN.findall(TEST_MODULE.sub(" ", text)), ";", ";"]
    for at, token in enumerate(tokens):
        if token in starts and tokens[at + 1] == "::" and tokens[at - 1] != "::":
            yield from read_tree(tokens, at, [])[0]


def module_path(source: Path, file: Path) -> list[str]:
    parts = list(file.relative_to(source).with_suffix("").parts)
    return parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts


def imports(source: Path, parent: list[str]) -> Graph:
    """Which of `parent`'s child modules each of them imports, with a file that does so."""
    texts = {file: code(file) for file in sorted(source.rglob("*.rs"))}
    modules = {file: module_path(source, file) for file in texts}
    tests = [
        [*modules[file], name] for file, text in texts.items() for name, _ in TEST_MODULE.findall(text)
    ]
    depth = len(parent)
    inside = {file: path for file, path in modules.items() if path[:depth] == parent}
    children = {path[depth] for path in inside.values() if len(path) > depth}
    origin = {child: child for child in children}
    for file in (file for file, path in inside.items() if path == parent):
        for statement in re.findall(r"\buse [^;]*;", texts[file]):
            for found in paths_from(re.sub(r"\b(self|crate)::", "", statement), children):
                origin.setdefault(found[-1], found[0])

    graph: Graph = {child: {} for child in children}
    for file, path in inside.items():
        if path == parent or any(path[: len(test)] == test for test in tests):
            continue
        for found in paths_from(texts[file], {"crate", "super"}):
            ups = found[:-1].count("super")
            target = found[1:] if found[0] == "crate" else path[: len(path) - ups] + found[ups:]
            if target[:depth] == parent and len(target) > depth:
                module = origin.get(target[depth])
                if module and module != path[depth]:
                    graph[path[depth]].setdefault(module, file)
    return graph


def cycle(graph: Graph) -> str | None:
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        ring: list[str] = error.args[1][::-1]
        return "".join(f"\n  {graph[a][b]} imports {b}" for a, b in itertools.pairwise(ring))
    return None


def check_itself() -> None:
    """A checker that found no import at all would pass everything."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder)
        (source / "a").mkdir()
        (source / "lib.rs").write_text("mod a; mod b; pub use b::{One, Two as Second};")
        (source / "a/mod.rs").write_text("mod inner;")
        (source / "a/inner.rs").write_text("use crate::{x::{Y, Z}, Second,};")
        (source / "b.rs").write_text('// crate::a\nconst A: &str = "crate::a";')
        assert cycle(imports(source, [])) is None
        (source / "b.rs").write_text("fn f() { super::a::g() }")
        assert cycle(imports(source, []))


def faults() -> Iterator[str]:
    listed = subprocess.check_output(["git", "ls-files", "*/src/lib.rs", "*/src/main.rs"], text=True)
    for source in sorted({Path(file).parent for file in listed.split()}):
        if ring := cycle(imports(source, [])):
            yield f"the modules of {source} form a cycle:{ring}"
    layers = imports(RUNTIME, ["core"])
    if not layers:
        yield f"{RUNTIME}/core has no layers"
    if ring := cycle(layers):
        yield f"the core's layers form a cycle:{ring}"
    modules = imports(RUNTIME, [])
    for module, imported in modules.items():
        if "core" in imported and module not in MAY_USE_CORE:
            yield f"{imported['core']} imports the core; it should use lowlevel"
    for module, file in modules.get("core", {}).items():
        if module != "primitive":
            yield f"{file} is in the core, and imports {module}"


if __name__ == "__main__":
    check_itself()
    found = list(faults())
    print("\n".join(found) or "No import cycles")
    sys.exit(bool(found))
