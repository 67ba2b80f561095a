"""A real Dask scheduler and workers, on the loopback address."""

import json
import os
import subprocess
import sys

from tests.support.helpers import ROOT
from tests.support.processes import wait_until


class Cluster:
    def __init__(self, folder):
        self.folder, self.file, self.workers = folder, folder / "scheduler.json", []
        folder.mkdir(exist_ok=True)
        self.file.unlink(missing_ok=True)
        self.scheduler = self._dask(
            "scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0"
        )
        wait_until(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]

    def _dask(self, *arguments, path=ROOT, wrapper=()):
        command = [*wrapper, sys.executable, "-m", "dask", *arguments, "--no-dashboard"]
        command += ["--host", "127.0.0.1", "--scheduler-file", self.file]
        with (self.folder / "log").open("a") as log:
            environment = os.environ | {"PYTHONPATH": str(path)}
            return subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log
            )

    def add_workers(self, count=1, **options):
        """With one thread each, and no nanny to revive them. They import qtool from `path`."""
        arguments = (
            "worker",
            "--nthreads",
            "1",
            "--no-nanny",
            "--dashboard-address",
            "127.0.0.1:0",
        )
        self.workers += [self._dask(*arguments, **options) for _ in range(count)]
        with self.client() as client:
            alive = sum(worker.poll() is None for worker in self.workers)
            client.wait_for_workers(alive, timeout=60)
        return self

    def client(self):
        from distributed import Client

        return Client(self.address, set_as_default=False)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()
