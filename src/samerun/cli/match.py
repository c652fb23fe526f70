from typing import Any

import click

from samerun.cli.output import reporting
from samerun.core.report import Report


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--only", multiple=True, metavar="GLOB", help="Judge just these keys, of either side. Repeatable.")
@click.option("--ignore", multiple=True, metavar="GLOB", help="Leave these keys out. Repeatable.")
@click.option("--a-root", metavar="KEY", help="Take just this subtree of A.")
@click.option("--b-root", metavar="KEY", help="Take just this subtree of B.")
@click.option("--adapter", metavar="PATH", help="A LoRA adapter that B has merged into A.")
@click.option("--map", metavar="FILE", help="Hold B to these rules: a saved map, or your own convention.")
@click.option("--save-map", metavar="FILE", help="If the check passes, write its rules here.")
@reporting()
def command(a: str, b: str, **options: Any) -> Report:
    """Prove that B is a faithful conversion of A, whatever its names, layout and quantization.

    Finds from content where each tensor of B comes from, and checks every element, that nothing of A is lost, and
    that all layers are treated alike. For GGUF, Megatron-core and litgpt it also checks that the layout and config are
    those that the target expects. It runs no model, and does not look at tokenizers or a graph's operators.

    \b
    Examples:
      samerun match SmolLM2-135M/ smollm2-q8_0.gguf
      samerun match base/ merged/ --adapter lora/

    Exit status: 0 faithful, 1 not, 2 unreadable, or with weights that cannot be decoded.
    """
    from samerun.checks.match import match

    return match(a, b, **options)
