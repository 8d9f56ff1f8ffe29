#!/usr/bin/env python3
"""Compares the items that the manual shows, as `cargo doc` has left them in DIRECTORY, with the lists beside this script.

A line that has gone may break a program. RFABRIC_UPDATE_DOCS=1 rewrites the lists.
It reads the HTML because rustdoc's JSON needs a nightly compiler, and changes with each.
"""
import html
import os
import re
import sys
from pathlib import Path
from typing import Iterator

HERE = Path(__file__).resolve().parent
# For each crate, the paths of the items that the manual and the examples show. The rest may change freely.
SHOWN = {
    "rfabric": r".*",
    # rfabric::raw: its objects, the provider traits with the settings that they declare, and the cache.
    "fabric_core": r"\w+|(provider|cache)::.*|settings::(Setting|Kind)",
    # It exports only what a carrier's author needs.
    "fabric_engine": r".*",
    "rfabric_conformance": r".*",
    "prov_auto": r"AutoNetwork",
    "prov_ofi": r"Library",
    "prov_verbs": r"check::(modify_qp|Transition)|sys::VerbsTable",
}
ITEM_PAGE = re.compile(r"(struct|enum|union|trait|fn|type|constant|static|macro)\.(\w+)\.html")
DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
HEADER = re.compile(r'<h2 id="([^"]+)"|<(h3|h4) class="code-header">(.*?)</\2>', re.DOTALL)
# Of the traits that the compiler implements, these are promised.
AUTOMATIC = re.compile(r"impl(<.*>)? (Send|Sync) for ")
UNSTABLE = re.compile(r"impl(<.*>)? (StructuralPartialEq|TrivialClone) for ")


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|ⓘ", "", markup).replace("<div", " <div")
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())
    # Where a line is wrapped depends on its length.
    return re.sub(r"([(<]) ", r"\1", re.sub(r",( ?[)}]|$)", r"\1", text)).replace(" )", ")")


def members(declaration: str) -> Iterator[str]:
    """Its head, and each field, variant or method, so that one more changes no other line."""
    head, _, body = declaration.partition(" { ")
    yield head
    depth, start, separator = 0, 0, ";" if " trait " in head else ","
    body = re.sub(r"// (Required|Provided) methods? ", "", body.removesuffix(" }")).replace("{ ... }", "{ ... };")
    for index, character in enumerate(body.replace("->", "--") + separator):
        depth += (character in "([{<") - (character in ")]}>")
        if character == separator and not depth:
            member, start = body[start:index].strip(), index + 1
            if member:
                yield member


def promises(page: str) -> Iterator[str]:
    for declaration in DECLARATION.findall(page)[:1]:
        yield from members(plain(declaration))
    section = ""
    for name, level, markup in HEADER.findall(page):
        section, text = name or section, plain(markup)
        if (section == "implementations" and level == "h4"
                or section == "trait-implementations" and level == "h3" and not UNSTABLE.match(text)
                or section == "synthetic-implementations" and AUTOMATIC.match(text)):
            yield text


def listing(root: Path, shown: str) -> set[str]:
    lines = set()
    for link in re.findall(r'<li><a href="([^"]+)"', (root / "all.html").read_text()):
        if item := ITEM_PAGE.fullmatch(Path(link).name):
            path = "::".join([*Path(link).parent.parts, item[2]])
            if re.fullmatch(shown, path):
                lines |= {f"{path}: {text}" for text in promises((root / link).read_text())}
    index = (root / "index.html").read_text()
    return lines | {plain(markup) for markup in re.findall(r"<code>(pub use .*?)</code>", index)}


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit("usage: check.py DIRECTORY")
    differences = []
    for crate, shown in SHOWN.items():
        today, record = listing(Path(sys.argv[1]) / crate, shown), HERE / f"{crate}.txt"
        if os.environ.get("RFABRIC_UPDATE_DOCS"):
            record.write_text("".join(f"{line}\n" for line in sorted(today)))
            continue
        recorded = set(record.read_text().splitlines())
        differences += [f"{crate} has lost   {line}" for line in sorted(recorded - today)]
        differences += [f"{crate} has gained {line}" for line in sorted(today - recorded)]
    if differences:
        print(*differences, "If that is meant, run `RFABRIC_UPDATE_DOCS=1 make lint`.", sep="\n", file=sys.stderr)
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main())
