"""`gabctl doctor`"""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from gabctl.cli import output
from gabctl.cli.options import DeviceOption, JsonFlag, QuietFlag, ThreadsOption
from gabctl.errors import GabError
lazy from gabctl import checkup, ops

EXAMPLES = {"doctor": "gabctl doctor --speed"}


def _measure(devices: list[ops.Device], *, shown: bool) -> list[dict[str, Any]]:
    if shown:
        print(f"\nTokens a second on {checkup.timed_model()}:", flush=True)
    speeds = []
    for device in devices:
        ops.use_device(device)
        for speed in checkup.speeds():
            speeds.append(speed._asdict())
            if shown:
                print(f"{speed.job:<16}  {device.upper()}  {speed.tokens_per_second:>9,.0f}", flush=True)
    return speeds


def doctor(
    speed: Annotated[
        bool, typer.Option("--speed", help="Also time training, a prompt and decoding on each device.")
    ] = False,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Show the device, and check that it computes the right numbers.

    A small mixture of experts is trained and decoded there and compared with a reference on the CPU. The exit status
    is 1 if they differ.
    """
    if advice := checkup.gpu_advice():
        output.warn(advice)
    ops.use_device(device)
    machine = checkup.describe_machine()
    if not as_json:
        sizes = {key: output.scaled(machine[key], "B") for key in ("memory", "device_memory") if machine[key]}
        output.show(machine | sizes | {"instruction_sets": " ".join(machine["instruction_sets"]) or "generic"}, False)
        print(flush=True)

    checks = []
    for check in checkup.all_checks():
        checks.append(check)
        if not as_json:
            verdict = "ok" if check.passed else f"WRONG, most of all in {check.worst}"
            print(f"{check.name:<16}  {verdict} (off by {check.error:.0e}, {check.tolerance:.0e} allowed)", flush=True)

    wrong = [check.name for check in checks if not check.passed]
    report = machine | {"checks": [asdict(c) | {"passed": c.passed} for c in checks], "passed": not wrong}
    if speed:
        both = device == "auto" and machine["device"] == "gpu"
        report["speeds"] = _measure(["gpu", "cpu"] if both else [machine["device"]], shown=not as_json)
    if as_json:
        output.print_json(report)
    if wrong:
        way_out = "pass --device cpu" if machine["device"] == "gpu" else "set NUMBA_CPU_NAME=generic"
        raise GabError(
            f"the {machine['device'].upper()} computes wrong numbers for {', '.join(wrong)}. Update gabctl, MLX and "
            f"the system. Until this check passes, {way_out}, and please report the output above."
        )
