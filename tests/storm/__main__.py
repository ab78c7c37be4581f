"""`./dev chaos`. It exits with 1 if a promise was broken."""

import argparse
import logging
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from onceproof.config.local.interrupts import termination_as_interrupt
from storm.chaos.sabotage import SABOTAGES


def positive(text):
    if int(text) <= 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return int(text)


def parse():
    parser = argparse.ArgumentParser(
        prog="./dev chaos", description="Test the promises under faults. See docs/development.md."
    )
    parser.add_argument(
        "mode",
        nargs="?",
        choices=["storm", "hosts", "machine"],
        default="storm",
        help="a storm on this host (the default), one on three hosts, or the state machine",
    )
    for name, default, meaning in [
        ("--seed", 1, "decides the jobs and the faults, or the histories"),
        ("--operations", 4_000, "how many jobs to send"),
        ("--faults", 50, "how many faults to inflict"),
        ("--seconds", 50, "how long to spread them over; a slow machine takes longer"),
        ("--patience", 120, "seconds without any progress before work counts as stuck"),
        ("--histories", 1_000, "how many the state machine tries"),
    ]:
        parser.add_argument(
            name, type=positive, default=default, metavar="N", help=f"{meaning} (%(default)s)"
        )
    parser.add_argument("--tasks", nargs="+", help="the state machine uses only these")
    parser.add_argument("--sabotage", choices=SABOTAGES, help="break Onceproof, to test the judge")
    parser.add_argument(
        "--defaults",
        action="store_true",
        help="Onceproof's own lease_ttl and settle_time, and in a storm only stock prefork workers",
    )
    parser.add_argument("--keep", action="store_true", help="keep the logs of a storm that passes")
    options = parser.parse_args()
    if options.defaults and options.mode == "machine":
        parser.error("--defaults is for a storm: the state machine has a clock of its own")
    return options


def storm(options, folder):
    from storm.chaos.hosts import Hosts
    from storm.chaos.loopback import Loopback
    from storm.chaos.run import run_storm
    from storm.chaos.timing import DEFAULTS, QUICK

    place = Hosts() if options.mode == "hosts" else Loopback(all_stock=options.defaults)
    timing = DEFAULTS if options.defaults else QUICK
    names = ("seed", "operations", "faults", "seconds", "patience", "sabotage")
    outcome = run_storm(
        place, folder, timing=timing, **{name: getattr(options, name) for name in names}
    )
    print(outcome)
    return outcome.promises_held


def machine(options, folder):
    from onceproof.config.local.postgres import LocalPostgres
    from onceproof.config.local.redis import LocalRedis
    from storm.machine.explore import explore
    from storm.machine.routine import Calm
    from storm.machine.rules import prepare
    from support.sandbox import REDIS_DATABASES, Sandbox

    logging.disable()  # every fault would be logged
    with (
        LocalPostgres() as postgres,
        LocalRedis(settings={"databases": REDIS_DATABASES}) as redis,
        Sandbox(postgres, redis, folder) as sandbox,
        ExitStack() as cleanup,
    ):
        new_world, calm = prepare(sandbox, cleanup), options.histories // 4 + 1
        given = {"start": options.seed, "tasks": options.tasks}
        explore(new_world, histories=calm, machine=Calm, **given)
        explore(new_world, histories=options.histories, **given)
    print(f"Every promise held in {options.histories:,} histories, and {calm:,} without faults.")
    return True


def main():
    options = parse()
    folder = Path(tempfile.mkdtemp(prefix="onceproof-chaos-"))
    print(f"Seed {options.seed}. Logs and ledgers: {folder}, kept on failure.", file=sys.stderr)
    try:
        with termination_as_interrupt():
            promises_held = (machine if options.mode == "machine" else storm)(options, folder)
    except KeyboardInterrupt:
        return 130
    if promises_held and not options.keep:
        shutil.rmtree(folder)
    return 0 if promises_held else 1


sys.exit(main())
