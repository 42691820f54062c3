"""The options that mean the same in several commands."""

from typing import Annotated

from typer import Option

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Of text that is neither Unicode nor Windows-1252.")]
Revision = Annotated[str | None, Option(metavar="NAME", help="The branch, tag or commit of a model on the hub.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")]
