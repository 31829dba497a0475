"""Solves generated models in every way, and fails on a false bound, a poor policy, a NaN, an error or a hang."""

import argparse
import collections
import faulthandler
import sys
import time

import jax

from stress.trials import FAULTS, SOUND, plan, run

_SECONDS_FOR_A_BATCH = 600
_REMARKS = 3


def main():
    parser = argparse.ArgumentParser("python -m stress", description=__doc__)
    parser.add_argument("--count", type=int, default=100_000, help="the number of models (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="draws the models, and their sizes, dtypes and methods")
    parser.add_argument("--only", type=int, nargs="+", help="run the trials with these numbers alone")
    parser.add_argument("--show", nargs="+", default=[], choices=SOUND, help="describe such models too")
    options = parser.parse_args()
    totals = collections.defaultdict(collections.Counter)
    for number, (trial, count) in enumerate(plan(options.seed, options.count)):
        if options.only and number not in options.only:
            continue
        counts, start = collections.Counter(), time.process_time()
        print(f"{number:3} {trial}", flush=True)
        faulthandler.dump_traceback_later(_SECONDS_FOR_A_BATCH, exit=True)
        for member, (verdict, question, remark) in enumerate(run(trial, count, (options.seed, number))):
            counts[verdict] += 1
            if verdict in (*FAULTS, *options.show) and counts[verdict] <= _REMARKS:
                about = f"{question.structure}, discount {question.case.discount}, scale {question.scale:g}"
                print(f"      {verdict}: model {member} ({about}): {remark}")
            if member % 25 == 0:
                faulthandler.dump_traceback_later(_SECONDS_FOR_A_BATCH, exit=True)
        print(f"    {_listed(counts)}; {time.process_time() - start:.0f} s")
        totals[trial.dtype] += counts
        jax.clear_caches()  # Each program holds memory mappings, of which a process has only so many.
    faulthandler.cancel_dump_traceback_later()
    everything = sum(totals.values(), collections.Counter())
    for name, counts in (*sorted(totals.items()), (f"all {everything.total():,} models", everything)):
        print(f"{name}: {_listed(counts)}")
    faults = sum(everything[verdict] for verdict in FAULTS)
    print(f"{faults} faults, in {time.process_time():.0f} CPU-seconds")
    return int(faults > 0)


def _listed(counts):
    return ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in (*SOUND, *FAULTS) if counts[verdict])


if __name__ == "__main__":
    sys.exit(main())
