"""Other people's text in the log, where it must neither start a line nor steer a terminal."""

import textwrap
import traceback

from optimum_neuron_nxd.report import logger


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def log_failure(message: str, error: Exception) -> None:
    """The traceback is indented, because an error may quote a request."""
    lines = "".join(traceback.format_exception(error)).rstrip().split("\n")
    logger.error("%s\n%s", message, textwrap.indent("\n".join(map(printable, lines)), "  | "))
