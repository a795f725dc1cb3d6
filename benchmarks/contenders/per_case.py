"""torch's MultiProcessTestCase, which spawns ranks for each case."""

import unittest

import torch.distributed as dist
import workload
from torch.testing._internal.common_distributed import MultiProcessTestCase


class Cases(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def run_test(self, *args):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        super().run_test(*args)


workload.add_cases(Cases)

if __name__ == "__main__":
    unittest.main(defaultTest="Cases")
