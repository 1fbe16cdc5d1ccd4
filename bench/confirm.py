"""How long a writer waits: with no holder, an idle one, one in trouble, and beside an RQ worker."""

import importlib.util
import os
import signal
import statistics
import subprocess
import sys
import time

import redis

from bench.fleet_support import (
    Service,
    hold,
    invalidate_each,
    invalidate_unheld,
    new_fleet,
    paced,
    percentile,
    run_chosen,
    spread,
)
from bench.support import duration, table

_BYSTANDERS = 4


def race_with_del(service, port, count):
    """A job. The two take turns, so that both meet the same noise."""
    client, ours, theirs = redis.Redis("127.0.0.1", port), [], []
    for number in range(count):
        ours.append(service.invalidate(f"unheld-{number}"))
        started = time.perf_counter()
        client.delete(f"plain-{number}")
        theirs.append(time.perf_counter() - started)
    return ours, theirs


def unheld(options):
    """A process that is woken sends XREAD to wait again, so the count of those is the count of wake-ups."""
    with new_fleet() as fleet:
        writer, *_ = fleet.add(1 + _BYSTANDERS)
        writer.run(invalidate_unheld, 1000, 0.1)
        start = fleet.usage()
        ours, theirs = writer.run(race_with_del, fleet.server.port, options.count)
        used = fleet.usage() - start
        ratio = statistics.median(ours) / statistics.median(theirs)
        table(["", "median", "99th percentile", "longest"], [["Seawall", *spread(ours)], ["`DEL`", *spread(theirs)]])
        scripts = (used["evalsha"] - used["renewals"]) / options.count
        print(f"\n{ratio:.2f} times DEL. {scripts:.2f} scripts each, and {used['xread']} wake-ups in all.")


def idle(options):
    with new_fleet() as fleet:
        writer, holder, *_ = fleet.add(2 + _BYSTANDERS)
        holder.run(hold, range(options.count))
        times = writer.run(invalidate_each, range(options.count))
        table(["", "median", "99th percentile", "longest"], [["one idle holder", *spread(times)]])


def compute(service):
    service.is_computing = True


def trouble(options):
    """Each trial has a new process, which meets its trouble at a random point of its lease."""
    troubles = {
        "none": lambda worker: None,
        "stopped": lambda worker: os.kill(worker.process.pid, signal.SIGSTOP),
        "killed": lambda worker: worker.process.kill(),
        "CPU-bound": lambda worker: worker.run(compute),
    }

    def rows(fleet):
        writer, *_ = fleet.add(1 + _BYSTANDERS)
        for label, befall in troubles.items():
            others, held = [], []
            for trial in range(options.trials):
                (victim,) = fleet.add(1)
                victim.run(hold, [id := f"{label}-{trial}"])
                time.sleep(0.3 + 0.2 * trial / options.trials)
                befall(victim)
                others += writer.run(invalidate_each, [f"unheld-{number}" for number in range(10)])
                held += writer.run(invalidate_each, [id])
                victim.process.kill()
            yield label, *spread(others)[::2], *spread(held)[::2]

    with new_fleet() as fleet:
        table(["trouble", "other names: median", "longest", "a name that it holds: median", "longest"], rows(fleet))


def rq_job(url):
    """RQ runs it in a fork, which exits without closing the cache."""
    Service(url).item("of the job")


def rq(options):
    """Stretches with and without jobs take turns."""
    if importlib.util.find_spec("rq") is None:
        print("Skipped, as RQ is not installed.")
        return
    queue_class = importlib.import_module("rq").Queue
    with new_fleet() as fleet:
        writer, *_ = fleet.add(1 + _BYSTANDERS)
        url, times = fleet.server.url, {"no jobs": [], "2 jobs a second": []}
        queue = queue_class(connection=redis.Redis.from_url(f"{url}/1"))
        # With the job's module imported ahead, as RQ advises. Otherwise each job spends its time on imports.
        program = "import bench.confirm, rq.cli; rq.cli.main()"
        with subprocess.Popen([sys.executable, "-c", program, "worker", "--quiet", "--url", f"{url}/1"]) as worker:
            try:
                time.sleep(2)
                for label in list(times) * 4:
                    writer.begin(invalidate_unheld, 200, options.seconds / 4)
                    for _ in paced(2, options.seconds / 4 * (label != "no jobs")):
                        queue.enqueue("bench.confirm.rq_job", url)
                    times[label] += writer.result()
            finally:
                worker.terminate()
        table(["", "median", "99th percentile", "longest"], ([label, *spread(each)] for label, each in times.items()))
        without, beside = (percentile(each, 99) for each in times.values())
        finished = queue.finished_job_registry.count
        print(f"\n{finished} jobs finished. The 99th percentile is {beside / without:.2f} times {duration(without)}.")


def add_options(parser):
    parser.add_argument("--count", type=int, default=3000, help="invalidations, in unheld and idle")
    parser.add_argument("--trials", type=int, default=10, help="for each trouble")
    parser.add_argument("--seconds", type=float, default=12, help="with RQ's jobs, and without")


if __name__ == "__main__":
    run_chosen(__doc__, [unheld, idle, trouble, rq], add_options)
