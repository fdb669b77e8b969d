"""Writes the registry into the end of the operator page."""

import sys
from pathlib import Path

from wgpu_ep import ops
from wgpu_ep.registry import MICROSOFT, OPERATORS

MARKER = "<!-- The rest is generated: python -m wgpu_ep.operator_page docs/operators.md -->\n"
_DOMAINS = {"": "Standard operators", MICROSOFT: f"{MICROSOFT} operators"}


def updated(page: str) -> str:
    """The page, with fresh tables after its marker."""
    ops.register_all()
    lines = [page.partition(MARKER)[0] + MARKER]
    for domain, title in _DOMAINS.items():
        names = sorted((name for owner, name in OPERATORS if owner == domain), key=str.lower)
        lines += [f"## {title} ({len(names)})", "", "| Operator | Attributes |", "|---|---|"]
        lines += [f"| {name} | {_attributes(domain, name)} |" for name in names]
        lines.append("")
    return "\n".join(lines)


def _attributes(domain: str, name: str) -> str:
    accepted = {
        attribute: values
        for version in OPERATORS[domain, name]
        for attribute, values in version.accepted_attributes().items()
    }
    return ", ".join(
        f"`{attribute}`" + (f" ({', '.join(map(str, values))})" if values else "")
        for attribute, values in sorted(accepted.items())
    )


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
