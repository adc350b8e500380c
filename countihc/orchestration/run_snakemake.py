"""Snakemake as the `countihc` command runs it: `python run_snakemake.py [--prefork] ARGUMENTS...`.

With `--prefork`, the modules that both Snakemake and the worker pool need are imported once, and the pool's server is
forked. The two processes then import their remaining modules in parallel.

Local jobs start without a rate limit, which is the default of Snakemake's API but not of its command line. Under a
limit each job leaves a timer that renews itself while other jobs wait, so the time per slide grows with the cohort.
"""

import atexit
import importlib
import os
import sys
from pathlib import Path

# Snakemake's Slurm plugin imports pandas.
SHARED_MODULES = ("asyncio", "pandas", "yaml", "countihc.orchestration.context")


def run_snakemake(argv: list[str]) -> int:
    """Run Snakemake with the arguments `argv` and the logger plugin, and return its exit status."""
    from snakemake.cli import args_to_api, parse_args
    from snakemake.exceptions import print_exception
    from snakemake_interface_logger_plugins.registry import LoggerPluginRegistry

    from countihc.orchestration import logger_plugin

    LoggerPluginRegistry().register_plugin("snakemake_logger_plugin_countihc", logger_plugin)
    try:
        parser, args = parse_args(argv)
        args.logger = [*args.logger, "countihc"]
        has_rate_limit = any(argument.startswith("--max-jobs-per") for argument in argv)
        if args.executor in (None, "local") and not has_rate_limit:
            args.max_jobs_per_timespan = None
        return 0 if args_to_api(args, parser) else 1
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int):
            return system_exit.code
        raise
    except Exception as error:  # noqa: BLE001
        print_exception(error)
        return 1


def main() -> None:
    """Run Snakemake with this process's arguments, and exit."""
    status = 1

    @atexit.register
    def exit_process() -> None:
        """Skip the interpreter's teardown, which takes 0.7 s or more. Registered first, this handler runs last."""
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)

    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Snakemake sets it for each job.
    if sys.argv[1] == "--prefork":
        del sys.argv[1]
        for name in SHARED_MODULES:
            importlib.import_module(name)
        from countihc.orchestration.worker_pool import start_server

        start_server(use_fork=True)
    status = run_snakemake(sys.argv[1:])


if __name__ == "__main__":
    # Import the package that contains this file, and leave the search order of all other packages as it is.
    sys.path.insert(0, str(Path(__file__).parents[2]))
    importlib.import_module("countihc")
    sys.path.append(sys.path.pop(0))
    main()
