"""`rapt doctor`: what is installed, what will run, and whether it works."""

import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import typer

import rapt
from rapt.cli.output import say
from rapt.dispatch import self_check, tables
from rapt.kernels.portable import architectures
from rapt.ops import registries
from rapt.problem.hardware import KIB, TARGETS, Hardware, device_hardware, real_device
from rapt.runtime import releases
from rapt.tuning.families import COMMON_CALL, COMMON_LATENT_CALL, COMMON_SPARSE_CALL
from rapt.tuning.support import support_rows


class Finding(NamedTuple):
    subject: str
    text: str
    is_fault: bool = False


def doctor() -> None:
    """Show versions, the device, its pipelines and tuning tables, and check the Hopper kernels against portable."""
    device = real_device(torch.device("meta"))  # the current GPU, or else the CPU
    hardware = device_hardware(device)
    faults = 0
    for findings in (_software(), _machine(device, hardware), _tables(hardware), _checks(device, hardware)):
        for subject, text, is_fault in findings:
            say(f"{subject:<11}{'PROBLEM: ' * is_fault}{text}")
            faults += is_fault
    if faults:
        raise typer.Exit(1)


def _software() -> Iterator[Finding]:
    yield Finding("rapt", rapt.__version__)
    yield Finding("python", platform.python_version())
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    yield Finding("torch", f"{torch.__version__}, {toolkit or 'for the CPU'}")
    if (release := releases.triton_release()) is None:
        yield Finding("triton", "not installed")
        return
    from triton import knobs

    yield Finding("triton", f"{release}, with its cache in {knobs.cache.dir}")


def _machine(device: torch.device, hardware: Hardware) -> Iterator[Finding]:
    if hardware.is_gpu:
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        sizes = f"{hardware.processors} processors, {hardware.shared_bytes // KIB} KB of shared memory"
        yield Finding("device", f"{card}: {hardware.arch}, {sizes}")
        if hardware.has_triton and not any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang"))):
            yield Finding("compiler", "Triton needs a C compiler, and finds none; install gcc or set CC", True)
    else:
        yield Finding("device", "Triton's interpreter" if hardware.arch == "interpreter" else "the CPU; no GPU found")
    names = [row[0] for row in support_rows([hardware])]
    yield Finding("pipelines", ", ".join(names))
    if hardware.is_gpu and all(name.startswith("torch.") for name in names):
        reasons = [rule.explain(None, hardware) for rule in architectures.RULES if not rule.holds(None, hardware)]
        yield Finding("pipelines", f"no kernel runs on this GPU: the portable back end {'; '.join(reasons)}", True)


def _tables(hardware: Hardware) -> Iterator[Finding]:
    paths = [*tables.user_paths(), *tables.shipped_paths()]
    findings = [_table(path, hardware) for path in paths]
    yield from findings or [Finding("tuning", f"no table; {tables.VARIABLE} can name one that `rapt tune` wrote")]
    if not any(finding.is_fault for finding in findings):
        try:
            tables.pinned_tiles(registries.FORWARD.impls, hardware)
        except ValueError as error:
            yield Finding("tuning", str(error), True)


def _table(path: Path, hardware: Hardware) -> Finding:
    try:
        table = tables.read_table(path)
        if judge := hardware if table.arch == hardware.arch else TARGETS.get(table.arch):
            tables.checked_tiles(path, table, registries.FORWARD.impls, judge)
    except ValueError as error:
        return Finding("tuning", str(error), True)
    use = "in use" if table.arch == hardware.arch else "not for this device"
    return Finding("tuning", f"{path}: for {table.arch}, {use}; entries: {len(table.entries)}")


def _checks(device: torch.device, hardware: Hardware) -> Iterator[Finding]:
    """Under any Triton, since the caller is asking."""
    if hardware.arch != "sm90" or not hardware.has_triton:
        yield Finding("self-check", "none, as no Hopper pipeline runs here")
        return
    proven = releases.triton_release() in releases.RUN_ON_HARDWARE
    yield Finding("self-check", "programs skip it under this Triton" if proven else "each program runs it once")
    for registry, problem, name in (
        (registries.FORWARD, COMMON_CALL, "hopper.forward"),
        (registries.FORWARD, COMMON_CALL, "hopper.whole_k"),
        (registries.FORWARD, COMMON_LATENT_CALL, "hopper.latent"),
        (registries.BACKWARD, COMMON_CALL, "hopper.backward"),
        (registries.BACKWARD, COMMON_CALL._replace(dim=512, v_dim=512), "hopper.backward_d512"),
        (registries.SPARSE, COMMON_SPARSE_CALL, "hopper.sparse"),
        (registries.SPARSE_BACKWARD, COMMON_SPARSE_CALL, "hopper.sparse_backward"),
    ):
        assert registry.make_trial is not None
        selection = registry.choose(problem, hardware, name).select(problem, hardware)  # with no table
        try:
            fault = self_check.fault_in(registry.make_trial(selection, hardware, device))
        except Exception as error:
            fault = f"it could not be compared ({self_check.root_cause(error)})"
        text = f"{name} agrees with the portable kernel" if fault is None else f"{name}: {fault}"
        yield Finding("self-check", text, fault is not None)
