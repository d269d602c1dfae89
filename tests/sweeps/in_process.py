"""A sweep's jobs in the test's own process, which saves the seconds that each worker takes to import torch."""

from unittest import mock

import torch

from mechicl.sweeps.job import Job


class InProcess:
    def __init__(self, store, options, workers):
        self.store = store
        self.options = options

    def check(self, configs):
        pass

    def submit(self, configs):
        for config in configs.values():
            Job(config, self.store, self.options, torch.get_num_threads())()

    def unfinished(self):
        return set()


def jobs_in_process():
    return mock.patch("mechicl.sweeps.executors.Local", InProcess)
