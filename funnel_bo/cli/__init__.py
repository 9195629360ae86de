"""The command line. Commands import their work inside their bodies, so that ``--help`` stays instant."""

import logging
import sys
from typing import Annotated

import typer

from funnel_bo import __version__
from funnel_bo.cli.describe import describe
from funnel_bo.cli.fit import fit
from funnel_bo.cli.gin_options import one_binding_per_flag
from funnel_bo.cli.output import say
from funnel_bo.cli.refine import refine
from funnel_bo.cli.sample import sample
from funnel_bo.cli.scan import scan
from funnel_bo.cli.search import search
from funnel_bo.cli.serve import serve
from funnel_bo.cli.suggest import suggest
from funnel_bo.cli.tune import tune

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
# Unknown options pass as arguments, so that a negative size gets its own message.
app.command(context_settings={"ignore_unknown_options": True})(search)
app.command()(refine)
app.command()(scan)
app.command()(describe)
app.command()(suggest)
app.command()(serve)
app.command()(fit)
app.command()(sample)
app.command()(tune)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"funnel-bo {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Structure searches steered by a Gaussian process over morphologies."""


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def run(arguments: list[str]) -> int:
    """Run one command and return its exit status. Bad input is one line on standard error, and status 2."""
    logger = logging.getLogger("funnel_bo")
    notes = _Notes()
    level = logger.level
    logger.addHandler(notes)
    logger.setLevel(logging.INFO)
    try:
        words = one_binding_per_flag(arguments) or ["--help"]
        return typer.main.get_command(app).main(words, "funnel-bo", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:
        return 141
    except Exception as error:
        is_usage = hasattr(error, "format_message")
        if not (is_usage or isinstance(error, (ValueError, TypeError, OSError))):
            raise
        message = error.format_message() if is_usage else str(error)  # type: ignore[attr-defined]
        say("error: " + " ".join(message.partition("In call to configurable")[0].split()))  # gin appends that
        return 2
    finally:
        logger.removeHandler(notes)
        logger.setLevel(level)


def main() -> None:
    sys.exit(run(sys.argv[1:]))
