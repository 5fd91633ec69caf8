"""`gabctl serve`"""

from pathlib import Path
from typing import Annotated, Any
lazy from importlib.util import find_spec

import typer

from gabctl.cli import output
from gabctl.cli.options import DeviceOption, DtypeOption, JsonFlag, ModelOption, QuietFlag, ThreadsOption
from gabctl.cli.options.model import open_model
from gabctl.cli.options.sampling import ParallelOption, ThinkFlag, sampling_flags
from gabctl.errors import InputError
from gabctl.infer.settings import PARALLEL, settings_for
lazy from gabctl import ops
lazy from gabctl.installing import extra_command
lazy from gabctl.serve.running import listen, serve_forever
lazy from gabctl.serve.service import Service

EXAMPLES = {
    "serve": "gabctl serve -m runs/chat --think\nGABCTL_API_KEY=SECRET gabctl serve -m runs/chat --host 0.0.0.0"
}


@sampling_flags(without=("max_tokens", "stop", "seed"))
def serve(
    *,
    model: ModelOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on. Beyond loopback it needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="GABCTL_API_KEY", help="The bearer token that clients must send."),
    ] = None,
    think: ThinkFlag = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The most tokens in a reply. Default: the context for chats, 16 for completions."),
    ] = None,
    sampling: dict[str, Any],
    parallel: ParallelOption = PARALLEL,
    queue: Annotated[int, typer.Option(min=0, help="Replies that may wait for a slot; more get a 429.")] = 256,
    dtype: DtypeOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Serve an OpenAI-compatible API under /v1, and a chat page at /.

    The sampling flags set the defaults for what a request leaves out.
    """
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError(f"serve needs FastAPI and uvicorn. Install them with: {extra_command('serve')}")
    with listen(host, port, api_key) as listener:
        ops.use_device(device)
        loaded = open_model(model, dtype)
        name = _name(Path(model) if model else loaded.path)
        service = Service(
            loaded, name, settings_for(loaded, sampling), max_tokens, think=think, slots=parallel, queue=queue
        )

        def announce(url: str) -> None:
            if as_json:
                output.print_json({"url": url, "model": service.name})
            output.say(f"Serving {service.name}. Chat at {url}/ or point an app at {url}/v1. Ctrl-C stops.")

        serve_forever(service, listener, api_key, announce)


def _name(model: Path) -> str:
    """What apps list the model as: its file's or its folder's name, and nothing of where that lies."""
    path = model.absolute()
    folder = path.parent if path.is_file() else path.resolve()
    if folder.parent.name == "snapshots":  # in the Hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return folder.parents[1].name.rpartition("--")[2]
    return path.stem if path.is_file() and path.stem not in ("model", "pytorch_model") else folder.name
