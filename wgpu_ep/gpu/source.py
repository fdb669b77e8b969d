"""Renders a shader's WGSL from its template."""

from types import SimpleNamespace

import jinja2

from wgpu_ep.target import Target
from wgpu_ep.wgsl import Shader

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("wgpu_ep.shaders", ""),
    undefined=jinja2.StrictUndefined,
    line_statement_prefix="$$",
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(shader: Shader, target: Target) -> str:
    template = TEMPLATES.get_template(f"{shader.template}.wgsl.jinja")
    has = SimpleNamespace(**dict(shader.present))
    return template.render(dict(shader.constants), shader=shader, target=target, has=has)


def numbered(source: str) -> str:
    return "\n".join(f"{number:4} {line}" for number, line in enumerate(source.splitlines(), 1))
